"""Loading and calling generated code. On the CPU that imports neither Inductor nor Dynamo, which take seconds."""

import hashlib
import importlib
import importlib.machinery
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from graphpickle._torch.operators import find_operator

Call = Callable[[list[Any]], Sequence[object]]

without_autocast = torch._C._DisableAutocast

_GUARDS: Any = torch._C._dynamo.guards
_DATA_POINTER_VARIABLE = "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"
_POOL_ALIGNMENT = 64
_FUNCTIONS: dict[str, object] = {}  # by the digest of their library


class Wrapper(NamedTuple):
    source: str  # of a module that defines `call`
    libraries: dict[str, tuple[str, bytes]]  # by the module's name for it: a function's own name, and its library
    constants: dict[str, torch.Tensor]  # those that the compiler made, by the module's name for them
    operators: list[str]
    triton_bundle: object


def _assert_tensor_metadata(tensor: Any, size: Any, stride: Any, dtype: torch.dtype, operator: str = "") -> None:
    if tensor is not None:
        if tensor.dtype != dtype:
            raise RuntimeError(f"{operator} returned {tensor.dtype}, where its fake kernel returns {dtype}")
        _GUARDS.assert_size_stride(tensor, size, stride, operator)


STAND_INS = {
    "extern_kernels": torch,
    "align": lambda nbytes: nbytes + -nbytes % _POOL_ALIGNMENT,
    "assert_tensor_metadata": _assert_tensor_metadata,
}
"""For what generated modules import from Inductor."""


def load_wrapper(wrapper: Wrapper) -> Call:
    if not all(map(find_operator, wrapper.operators)):
        importlib.import_module("torch._inductor.lowering")  # it defines operators of its own
    if missing := [name for name in wrapper.operators if not find_operator(name)]:
        raise ImportError(f"the operators {missing} are not registered")
    if wrapper.triton_bundle is not None:
        importlib.import_module("torch._inductor.triton_bundler").TritonBundler.read_and_emit(wrapper.triton_bundle)
    torch.cpu._init_amx()  # Linux lets a process use those instructions only after it has asked
    kernels = {name: _load_function(*library) for name, library in wrapper.libraries.items()}
    names: dict[str, Any] = {**STAND_INS, **kernels, "__name__": "graphpickle_kernels"}
    exec(compile(wrapper.source, "<kernels>", "exec", dont_inherit=True), names)
    names.update(wrapper.constants)
    return names["call"]


def _load_function(function: str, library: bytes) -> object:
    """A library is never unloaded, so each is loaded once."""
    digest = hashlib.sha256(library).hexdigest()
    if digest not in _FUNCTIONS:
        os.environ[_DATA_POINTER_VARIABLE] = str(_GUARDS._torchinductor_pyobject_tensor_data_ptr)
        with tempfile.TemporaryDirectory(prefix="graphpickle-") as folder:
            path = os.path.join(folder, f"{digest}.so")
            Path(path).write_bytes(library)
            loader = importlib.machinery.ExtensionFileLoader(f"graphpickle_{digest}.{function}", path)
            module = loader.create_module(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))
        _FUNCTIONS[digest] = getattr(module, function)
    return _FUNCTIONS[digest]


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer expects to see each operator."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )
