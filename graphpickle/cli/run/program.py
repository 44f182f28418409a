"""From the words after `graphpickle run` to the command line that is executed."""

import dataclasses
import os
import re
import shutil
import sys
from pathlib import Path

from graphpickle._format.files import clean_path, file_errors
from graphpickle.errors import MissingFileError, UsageError

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")
_PYTHON_NAME = re.compile(r"(python|pypy)[\d.]*t?")
_MACHINE_CODE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # Linux, and the two formats of macOS


@dataclasses.dataclass(frozen=True)
class Program:
    executable: str
    arguments: list[str]
    """With the program's own name first."""
    ignores_environment: bool = False
    """It is a Python that was given -E or -I, so it must not see the user's PYTHON* variables."""


def find_program(words: list[str]) -> Program:
    """What `python` would run if there is such a thing, and otherwise what a shell would."""
    if words in ([], [""], ["-m"], ["-c"]):
        remedy = "Name a script or a command, a module after -m, or code after -c."
        raise UsageError("there is no program to run", remedy=remedy)
    first, *rest = words
    if first.startswith("-") and not os.path.exists(first):
        return _with_this_python(words)
    path = first if os.path.exists(first) else str(clean_path(first))
    if _is_for_python(path):
        return _with_this_python(["--", path, *rest] if path.startswith("-") else [path, *rest])
    executable = path if os.path.isfile(path) else shutil.which(path)
    if executable:
        return Program(executable, [path, *rest])
    if os.path.isdir(path):
        raise UsageError(f"the folder {first!r} has no __main__.py", remedy="Name a script in it.")
    if os.sep in path:
        with file_errors("run", path):
            os.stat(path)  # This tells a missing file from a folder that cannot be entered.
    raise MissingFileError(
        f"there is no script {first!r}, and no such command on PATH", remedy="Check the name. For a module, write -m."
    )


def reading_pythonpath(program: Program) -> Program:
    """The same program, less the interpreter's flags that would keep it from importing our sitecustomize.py."""
    command = [program.executable, *program.arguments[1:]]
    if not _is_python(program.executable):
        command = [*_shebang(program.executable), *command]
    if not _is_python(command[0]):
        return program
    flags, rest = _split_flags(command[1:])
    if not {"-E", "-I", "-S"}.intersection(flags):
        return program
    kept = [flag for flag in flags if flag not in ("-E", "-I", "-S")]
    if "-I" in flags:  # It stands for -E, -s and -P. The last is new in Python 3.11.
        has_safe_path = sys.version_info >= (3, 11) and os.path.realpath(command[0]) == os.path.realpath(sys.executable)
        kept += ["-s", "-P"] if has_safe_path else ["-s"]
    return Program(command[0], [command[0], *kept, *rest], ignores_environment="-E" in flags or "-I" in flags)


def _with_this_python(words: list[str]) -> Program:
    """It gets the flags that this process was started with, such as the -u of torchrun."""
    flags, _ = _split_flags(sys.orig_argv[1:])
    return Program(sys.executable, [sys.executable, *flags, *words])


def _split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """Python's flags, each as a word of its own, and the rest: `-sEm a` becomes `-s -E` and `-m a`."""
    flags, rest = [], list(words)
    while rest and rest[0] != "--" and (found := re.fullmatch(r"-(?!$)([^cmWX]*)([cmWX]?)(.*)", rest[0], re.DOTALL)):
        word = rest.pop(0)
        if word.startswith("--"):
            flags += [word, *([rest.pop(0)] if word == "--check-hash-based-pycs" and rest else [])]
            continue
        switches, option, value = found.groups()
        flags += [f"-{letter}" for letter in switches]
        if option in ("c", "m"):
            return flags, [f"-{option}{value}", *rest]
        if option:
            flags += [f"-{option}{value}", *([rest.pop(0)] if rest and not value else [])]
    return flags, rest


def _is_python(executable: str) -> bool:
    return bool(_PYTHON_NAME.fullmatch(Path(executable).name))


def _is_for_python(path: str) -> bool:
    """Whether `path` is a script for this interpreter, and not a command or nothing at all."""
    if os.path.isdir(path):
        return any(Path(path, name).exists() for name in ("__main__.py", "__main__.pyc"))
    if not os.path.isfile(path) or path.lower().endswith(_PYTHON_SUFFIXES):
        return os.path.exists(path)
    if not (shebang := _shebang(path)):
        return not _first_line(path).startswith(_MACHINE_CODE)
    # A console script, such as .venv/bin/uvicorn, stands beside the interpreter of its own environment.
    is_console_script = os.path.realpath(Path(shebang[0]).parent) == str(Path(os.path.realpath(path)).parent)
    return any(map(_is_python, shebang)) and not (is_console_script and os.access(path, os.X_OK))


def _shebang(path: str) -> list[str]:
    line = _first_line(path)
    return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []


def _first_line(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.readline(4096)
    except OSError:  # Running it will give the cause.
        return b""
