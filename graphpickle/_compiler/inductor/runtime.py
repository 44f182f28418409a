"""Loading what capture.py took from Inductor. On the CPU that imports neither Inductor nor Dynamo, which take seconds.

Captured modules are stored, and import this one by name: `functions`, `require_operators` and the stand-ins are theirs.
"""

import importlib
import importlib.machinery
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from graphpickle._torch.operators import find_operator

Libraries = dict[str, tuple[str, bytes]]
"""Built kernels, by digest. For C++: the name of the function, and its shared library. For Triton, whose digests start
with GPU_PREFIX: the configurations that are stored, as text, and what gpu_kernels.pack made of them.
"""

GPU_PREFIX = "gpu-"

Call = Callable[[list[Any]], Sequence[object]]

functions: dict[str, object] = {}
"""Each kernel that is loaded, by its digest. None is ever unloaded."""

_DATA_POINTER_VARIABLE = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"
_POOL_ALIGNMENT = 64


class Wrapper(NamedTuple):
    """Inductor's generated module, with all that it takes to run it outside torch.compile."""

    source: str  # it defines `call`
    libraries: Libraries
    constants: dict[str, torch.Tensor]  # those that the compiler made, by the module's name for them


class Variant(NamedTuple):
    """A program's kernels for some of its sizes. They take the weights, the inputs and then `passed_sizes`."""

    conditions: str  # what the compiler assumed of flat_sizes(inputs), which it calls L["t0"] and so on
    passed_sizes: list[int]  # positions in flat_sizes(inputs)
    updated: list[int]  # the arguments that are written to
    views: str | None  # the source that aliasing.split_off_views returned
    wrapper: Wrapper


def load_wrapper(wrapper: Wrapper) -> Call:
    load_libraries(wrapper.libraries)
    names: dict[str, Any] = {"__name__": "graphpickle_kernels"}
    exec(compile(wrapper.source, "<kernels>", "exec", dont_inherit=True), names)
    names.update(wrapper.constants)
    return names["call"]


def load_libraries(libraries: Libraries, parent: str | None = None) -> None:
    """Fill `functions`. C++ kernels pass through `parent`, or the temporary folder, which must allow executables."""
    if missing := {digest: entry for digest, entry in cpp_kernels_in(libraries).items() if digest not in functions}:
        _load_cpp_kernels(missing, parent)
    if for_gpus := gpu_kernels_in(libraries):
        _load_gpu_kernels(for_gpus)


def cpp_kernels_in(libraries: Libraries) -> Libraries:
    return {digest: entry for digest, entry in libraries.items() if not digest.startswith(GPU_PREFIX)}


def gpu_kernels_in(libraries: Libraries) -> Libraries:
    return {digest: entry for digest, entry in libraries.items() if digest.startswith(GPU_PREFIX)}


def _load_gpu_kernels(libraries: Libraries) -> None:
    from graphpickle._compiler.inductor import gpu_kernels  # it imports Triton and Inductor

    for digest, (choices, packed) in libraries.items():
        loaded = functions.get(digest)
        if loaded is None or not (gpu_kernels.has_winner(loaded) or gpu_kernels.choices_of(loaded) == choices):
            functions[digest] = gpu_kernels.unpack(packed)


def _load_cpp_kernels(libraries: Libraries, parent: str | None) -> None:
    torch.cpu._init_amx()  # Linux lets a process use those instructions only after it has asked
    guards: Any = torch._C._dynamo.guards
    os.environ[_DATA_POINTER_VARIABLE] = str(guards._torchinductor_pyobject_tensor_data_ptr)
    with tempfile.TemporaryDirectory(prefix="graphpickle-", dir=parent) as folder:
        for digest, (function, library) in libraries.items():
            path = os.path.join(folder, f"{digest}.so")
            Path(path).write_bytes(library)
            loader = importlib.machinery.ExtensionFileLoader(f"graphpickle_{digest}.{function}", path)
            module = loader.create_module(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))
            functions[digest] = getattr(module, function)


def require_operators(*names: str) -> None:
    """Fail as a module loads, rather than in its first call. Each name is "namespace.operator"."""
    if not all(map(find_operator, names)):
        importlib.import_module("torch._inductor.lowering")  # it defines operators of its own
    if missing := [name for name in names if not find_operator(name)]:
        raise ImportError(f"the operators {missing} are not registered")


# Stand-ins for what generated modules import from Inductor.

extern_kernels = torch


def align(nbytes: int) -> int:
    return nbytes + -nbytes % _POOL_ALIGNMENT


def assert_tensor_metadata(
    tensor: torch.Tensor | None, size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, operator: str = ""
) -> None:
    if tensor is not None:
        if tensor.dtype != dtype:
            raise RuntimeError(f"{operator} returned {tensor.dtype}, where its fake kernel returns {dtype}")
        torch._C._dynamo.guards.assert_size_stride(tensor, size, stride, operator)
