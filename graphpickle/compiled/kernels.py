"""A set of kernels: as it is stored, and as it runs. Kernels trust their arguments, so all is checked here first."""

import operator
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphpickle.compiled.signature import GUARD_GLOBALS, InputChecker, InputForm, Signature
from graphpickle.compiled.torch_private.running import Wrapper, is_intercepted, load_wrapper

Layout = tuple[torch.dtype, torch.device, tuple[int, ...], tuple[int, ...]]

_GPU_ALIGNMENT = 16  # Triton kernels assume it of every argument
_TYPE_OF = operator.attrgetter("dtype", "device")  # the generated code checks sizes and strides, and not these


class KernelSet(NamedTuple):
    built_for: dict[str, str]
    read: Callable[[], bytes]  # a packed Build


class Build(NamedTuple):
    """All that it takes to run a program without its graph, but for the weights."""

    signature: Signature
    weight_layouts: list[Layout]
    dimension_orders: list[tuple[int, ...]]  # of each input that varies, from the outermost in memory
    passed_sizes: list[int]  # those of flat_sizes() that follow the inputs as further arguments
    conditions: str  # what the compiler assumed of flat_sizes(), which it calls L["t0"] and so on
    updated: list[int]  # the arguments that are written to
    wrapper: Wrapper

    def pack(self) -> bytes:
        """As tuples, so that the bytes do not depend on where our classes live."""
        signature = self.signature._replace(inputs=[tuple(form) for form in self.signature.inputs])  # type: ignore[misc]
        return pickle.dumps((tuple(signature), *self[1:-1], tuple(self.wrapper)), protocol=5)

    @classmethod
    def unpack(cls, data: bytes) -> "Build":
        """This runs whatever the data asks, as its kernels would."""
        parts, *middle, wrapper = pickle.loads(data)
        signature = Signature(*parts)
        signature = signature._replace(inputs=[InputForm(*form) for form in signature.inputs])
        return cls(signature, *middle, Wrapper(*wrapper))  # type: ignore[call-arg]


class Misfit(Exception):
    """Says why kernels cannot be used."""


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride()


def flat_sizes(inputs: Sequence[Any]) -> list[Any]:
    return [size for value in inputs for size in (value.shape if isinstance(value, torch.Tensor) else [value])]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie in its memory as its strides say."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
    )


class Kernels:
    def __init__(self, build: Build, weights: Mapping[str, Any]) -> None:
        self.signature, self.checker = build.signature, InputChecker(build.signature)
        self._weights = [weights[key] for key in build.signature.weights]
        for key, weight, layout in zip(build.signature.weights, self._weights, build.weight_layouts, strict=True):
            if not (is_plain(weight) and _is_aligned(weight)):
                raise Misfit(f"the weight {key!r} is not an ordinary tensor with data")
            if layout_of(weight) != layout:
                raise Misfit(f"they take the weight {key!r} as {layout}, and it is {layout_of(weight)}")
        self._weight_types = list(map(_TYPE_OF, self._weights))
        self._orders, self._passed_sizes, self._updated = build.dimension_orders, build.passed_sizes, build.updated
        self._conditions = compile(build.conditions, "<size conditions>", "eval")
        try:
            self._call = load_wrapper(build.wrapper)
        except Exception as error:  # the system's loader, Triton and the GPU's driver each have their own
            raise Misfit(f"they cannot be loaded here ({type(error).__name__}: {error!s:.300})") from error

    def misfit(self, inputs: Sequence[Any]) -> str | None:
        """Why these inputs, for which the program holds, are not for the kernels."""
        if is_intercepted():
            return "a dispatch mode, a function transform or a tracer is active"
        if not all(is_plain(value) if isinstance(value, torch.Tensor) else type(value) is int for value in inputs):
            return "an input is not an ordinary tensor with data"
        if list(map(_TYPE_OF, self._weights)) != self._weight_types:  # `model.half()` changes them in place
            return "a weight has been given another dtype or device"
        sizes = {f"t{position}": size for position, size in enumerate(flat_sizes(inputs))}
        if not eval(self._conditions, {**GUARD_GLOBALS, "L": sizes}):
            return "the compiler assumed other sizes than those of these inputs"
        if self._updated and shares_memory([*self._weights, *inputs], self._updated):
            return "a tensor that the program updates shares its memory with another"
        return None

    def __call__(self, inputs: Sequence[Any]) -> Sequence[object]:
        given = [*self._weights, *inputs]
        arguments = [*self._weights, *map(in_order, inputs, self._orders)]
        sizes = flat_sizes(inputs)
        outputs = self._call([*arguments, *(sizes[position] for position in self._passed_sizes)])
        for position in self._updated:
            if arguments[position] is given[position]:
                torch.autograd.graph.increment_version(given[position])
            else:
                given[position].copy_(arguments[position])
        return outputs


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or not tensor.data_ptr() % _GPU_ALIGNMENT


def in_order(value: Any, order: tuple[int, ...]) -> Any:
    if not isinstance(value, torch.Tensor) or (value.permute(order).is_contiguous() and _is_aligned(value)):
        return value
    with torch.inference_mode(False):  # so that the copy counts its updates
        copy = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
    return copy.copy_(value)


def shares_memory(arguments: Sequence[Any], updated: Sequence[int]) -> bool:
    """Whether an updated tensor may overlap another argument."""
    spans = [
        (*_span(value), position)
        for position, value in enumerate(arguments)
        if isinstance(value, torch.Tensor) and value.numel()
    ]
    written, end_of_any, end_of_written = set(updated), 0, 0
    for start, end, position in sorted(spans):
        if start < (end_of_any if position in written else end_of_written):
            return True
        end_of_any = max(end_of_any, end)
        end_of_written = max(end_of_written, end) if position in written else end_of_written
    return False


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()
