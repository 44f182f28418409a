"""Identifying native code: extension modules, and libraries that register operators."""

import builtins
import functools
import hashlib
import importlib.machinery
import mmap
import os
import re
import struct
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from graphpickle._compiler import Bypass
from graphpickle._compiler.introspect.origins import TORCH_FOLDER, digest, is_installed

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_NOTE, _DYNAMIC, _DYNAMIC_SYMBOLS = 7, 6, 11  # types of section
_NEEDED, _BUILD_ID, _UNDEFINED = 1, 3, 0
_FILE_CALL = re.compile(
    rb"(__)?(f?open(at)?|freopen|opendir|scandir|glob|mmap|p?readv?|fread|fgetc|fgets|recv(from|msg)?|popen|system"
    rb"|[lf]?x?stat(at|x)?|f?access(at)?|readlink(at)?|realpath)(64)?(_2|_chk)?"
    rb"|_Z.*(basic_(i?fstream|filebuf)|filesystem).*"
    rb"|PyImport_\w+|PyFile_\w+|PyEval_Get(Frame)?Builtins"  # These lead to Python's own `open`, as in Cython's code.
)
_GPU_TOOLKIT = re.compile(r"lib(cudart|cublas|cudnn|nccl|nvrtc|amdhip)")  # These read the driver's files.
_REGISTERS_OPERATORS = re.compile(rb"5torch7Library|torch_library_(impl|def)|3c1017RegisterOperators")
_VARIABLE_NAME = re.compile(rb"[A-Z][A-Z0-9_]{2,}(?=\0)")
# Every image has its own build of these, and Python and torch run on them too.
_RUNTIME = re.compile(r"(ld-linux|lib(c|m|dl|rt|pthread|util|gcc_s|stdc\+\+|gomp|python|cuda|nv|torch|c10))[-._\d]")
_EXECUTABLE = re.compile(rb" r-xp [^/\n]*(/.*)")
_PYTHONS_CLASSES = frozenset(map(id, (*vars(builtins).values(), *vars(types).values())))
_WRITABLE = re.compile(rb"^(\w+)-(\w+) rw", re.MULTILINE)
_MAPS = Path("/proc/self/maps")


class Library(NamedTuple):
    identity: str
    """Its build id, or else a hash of its content."""
    needs: tuple[str, ...] = ()
    registers_operators: bool = False
    reads_environment: bool = False


def is_extension(file: object) -> bool:
    return isinstance(file, str) and file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))


def extensions_in(package: str) -> list[str]:
    """The names of a package's extension modules that are imported."""
    names = [name for name in list(sys.modules) if name == package or name.startswith(f"{package}.")]
    return sorted(name for name in names if is_extension(getattr(sys.modules[name], "__dict__", {}).get("__file__")))


def module_of(cls: type) -> str:
    """That of a class written in C. One that names no module, as PyO3's need not, claims to be a builtin."""
    if cls.__module__ == "builtins" and id(cls) not in _PYTHONS_CLASSES:
        for name, module in sorted(sys.modules.items()):
            scope = getattr(module, "__dict__", {})
            if scope.get(cls.__name__) is cls and is_extension(scope.get("__file__")):
                return name
    return str(cls.__module__)


def loaded_files() -> dict[str, str]:
    """The shared libraries of this process other than torch's, by file name. Empty where Linux does not list them."""
    files = set(map(os.fsdecode, _EXECUTABLE.findall(_MAPS.read_bytes()))) if _MAPS.exists() else set()
    return {os.path.basename(file): file for file in sorted(files) if not file.startswith(TORCH_FOLDER)}


def has_address(numbers: set[int]) -> bool:
    """Whether one of these lies in the memory of this process. Where Linux does not list that, any may."""
    if not numbers or not _MAPS.exists():
        return bool(numbers)
    regions = [(int(start, 16), int(end, 16)) for start, end in _WRITABLE.findall(_MAPS.read_bytes())]
    return any(start <= number < end for start, end in regions for number in numbers)


def identity_of(file: str) -> str:
    """A hash of a library, of those that it links to, and of the environment variables that they may read."""
    found = _with_linked(file)
    variables = {name for path, library in found.items() if library.reads_environment for name in _variable_names(path)}
    environment = sorted((name, value) for name, value in os.environ.items() if name in variables)
    return "#" + digest(repr((sorted(library.identity for library in found.values()), environment)))


def can_read_files(file: str) -> bool:
    """Whether a library, or one that it links to, has the means to. Nothing shows whether a call makes use of them."""
    return any(_has_file_calls(path) for path in _with_linked(file) if not _GPU_TOOLKIT.match(os.path.basename(path)))


def _with_linked(file: str) -> dict[str, Library]:
    loaded, pending, found = loaded_files(), [file], {}
    if f"{os.path.basename(file)} (deleted)" in loaded:
        raise Bypass(f"{os.path.basename(file)} has been replaced since it was loaded")
    while pending:
        path = pending.pop()
        library = found[path] = _read(path)
        for name in library.needs:
            # The name that is needed may be that of a link, such as libz.so.1 for libz.so.1.3.
            matches = [path for base, path in loaded.items() if base.startswith(name) and not _RUNTIME.match(name)]
            pending += [path for path in matches if path not in found]
    return found


def users_operator_libraries() -> dict[str, str]:
    """Libraries that register operators and belong to no installed package. They may replace torch's own kernels."""
    files = {name: file for name, file in loaded_files().items() if not is_installed(file) and not _RUNTIME.match(name)}
    return {
        name: identity_of(file)
        for name, file in files.items()
        if os.path.isfile(file) and _read(file).registers_operators
    }


def libraries_naming(operator: str) -> list[str]:
    """The file names of the libraries that may have registered an operator, as in "namespace::name"."""
    found = []
    for name, file in loaded_files().items():
        if os.path.isfile(file) and _read(file).registers_operators:
            with _mapped(file) as content:
                found += [name] if content.find(operator.partition("::")[0].encode()) >= 0 else []
    if not found:
        raise Bypass(f"the library that defines {operator} cannot be found")
    return found


@functools.cache
def _read(file: str) -> Library:
    """Cached, since a process goes on running the library that it first loaded from a path."""
    with _mapped(file) as content:
        if content[:6] != _ELF_64_LITTLE_ENDIAN:
            return Library(hashlib.sha256(content).hexdigest())
        sections, build_id, needs, names = list(_sections(content)), None, [], b""
        for kind, start, size, link in sections:
            if kind == _NOTE:
                name_size, id_size, note = struct.unpack_from("<III", content, start)
                if note == _BUILD_ID and content[start + 12 : start + 12 + name_size] == b"GNU\0":
                    build_id = content[start + 16 : start + 16 + id_size].hex()
            elif kind in (_DYNAMIC, _DYNAMIC_SYMBOLS):
                names = content[sections[link][1] : sections[link][1] + sections[link][2]]
                rows = struct.iter_unpack("<qQ", content[start : start + size]) if kind == _DYNAMIC else ()
                needs += [os.fsdecode(names[at : names.index(b"\0", at)]) for tag, at in rows if tag == _NEEDED]
        identity = build_id or hashlib.sha256(content).hexdigest()
    return Library(identity, tuple(needs), bool(_REGISTERS_OPERATORS.search(names)), b"getenv\0" in names)


@functools.cache
def _has_file_calls(file: str) -> bool:
    with _mapped(file) as content:
        if content[:6] != _ELF_64_LITTLE_ENDIAN:
            return True
        return any(map(_FILE_CALL.fullmatch, _imported_symbols(content)))


def _imported_symbols(content: mmap.mmap) -> Iterator[bytes]:
    sections = list(_sections(content))
    for kind, start, size, link in sections:
        if kind == _DYNAMIC_SYMBOLS:
            names = sections[link][1]
            for name, section in struct.iter_unpack("<I2xH16x", content[start : start + size]):
                if section == _UNDEFINED:
                    yield content[names + name : content.find(b"\0", names + name)]


def _sections(content: mmap.mmap) -> Iterator[tuple[int, int, int, int]]:
    """The type, offset, size and linked section of each section of an ELF file."""
    (table,), (row_size, count) = struct.unpack_from("<Q", content, 0x28), struct.unpack_from("<HH", content, 0x3A)
    for row in range(table, table + count * row_size, row_size):
        yield struct.unpack_from("<4xI16xQQI", content, row)


@functools.cache
def _variable_names(file: str) -> frozenset[str]:
    with _mapped(file) as content:
        return frozenset(name.decode() for name in _VARIABLE_NAME.findall(content))


def _mapped(file: str) -> mmap.mmap:
    with open(file, "rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
