"""The stored forms of a backend's result. Only a Bundle needs AOTAutograd and Inductor to be imported."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from graphpickle._compiler.inductor import runtime
from graphpickle._compiler.inductor.runtime import Libraries

Compiled = Callable[..., Any]


@dataclasses.dataclass
class Bundle:
    """AOTAutograd's entry: a forward, a backward, and the wrappers around them."""

    entry: Any


@dataclasses.dataclass
class Inference:
    """Inductor's module for a forward on the CPU, around which AOTAutograd would only switch gradients off."""

    source: str
    constants: dict[str, torch.Tensor]


@dataclasses.dataclass
class CustomResult:
    """The result of a backend that implements torch's SerializableCallable."""

    kind: Any
    data: bytes


@dataclasses.dataclass
class PlainGraph:
    """A graph that runs as it is. The pickler of entries stores it as a payload, since torch's own changes some."""

    gm: torch.fx.GraphModule


@dataclasses.dataclass
class Split:
    """A graph that DistributedDataParallel has split at its buckets."""

    outer: PlainGraph
    """It calls each part as a submodule."""
    parts: dict[str, tuple["Form", bool]]
    """By name: the part, and whether its one output is to be taken out of a tuple."""


Form = Bundle | Inference | CustomResult | PlainGraph | Split


def restore(form: Form, libraries: Libraries, settings: dict[str, Any], gpu: int | None) -> Compiled:
    """`settings` are Inductor's. `gpu` is the index to run on, for a result that follows the current device."""
    if isinstance(form, CustomResult):
        return form.kind.deserialize_compile_artifacts(form.data)
    if isinstance(form, PlainGraph):
        return form.gm.forward
    if isinstance(form, Split):
        for name, (part, unwraps) in form.parts.items():
            form.outer.gm.add_module(name, _Bucket(restore(part, libraries, settings, gpu), unwraps))
        return form.outer.gm
    runtime.load_libraries(libraries, cache_dir())  # Inductor's folder is known to allow executable files.
    if isinstance(form, Inference):
        return _without_gradients(runtime.load_wrapper(runtime.Wrapper(form.source, libraries, form.constants)))
    from graphpickle._compiler.inductor.bundles import restore_bundle

    return restore_bundle(form.entry, settings, gpu)


def on_gpu(compiled: Compiled, index: int) -> Compiled:
    """Kernels that follow the current device must still run where their inputs are, if the program switches."""

    def run(*args: Any) -> Any:
        if torch._C._cuda_getDevice() == index:
            return compiled(*args)
        with torch.cuda.device(index):
            return compiled(*args)

    return run


def _without_gradients(call: runtime.Call) -> Compiled:
    def run(*args: Any) -> Any:
        if not torch.is_grad_enabled():
            return call(list(args))
        with torch.no_grad():
            return call(list(args))

    return run


class _Bucket(torch.nn.Module):
    """One part of a Split, with the attributes of the module that DDPOptimizer wraps it in."""

    def __init__(self, submod: Compiled, unwrap_singleton_tuple: bool) -> None:
        super().__init__()
        self.submod, self.unwrap_singleton_tuple = submod, unwrap_singleton_tuple

    def forward(self, *args: Any) -> Any:
        outputs = self.submod(*args)
        return outputs[0] if self.unwrap_singleton_tuple and isinstance(outputs, tuple | list) else outputs
