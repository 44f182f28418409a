"""A set of kernels: as it is stored, and as it runs. Kernels trust their arguments, so all is checked here first."""

import copy
import functools
import math
import operator
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphpickle._compiler import machine
from graphpickle._compiler.inductor.layouts import flat_sizes
from graphpickle._compiler.inductor.runtime import Call, Libraries, Variant, Wrapper, load_wrapper
from graphpickle._torch.tensors import storage_identity
from graphpickle.compiled.signature import GUARD_GLOBALS, InputChecker, InputForm, Signature
from graphpickle.compiled.torch_private.state import is_intercepted
from graphpickle.compiled.weights import Weights, has_memory, is_plain

Layout = tuple[torch.dtype, torch.device, tuple[int, ...], tuple[int, ...]]

_KERNEL_LAYOUT = "kernel layout"  # of a Build, as it is stored
_CURRENT_LAYOUT = "2"
_UNSOUND_LAYOUT = "1"  # such kernels can be wrong for sizes of 1, and can return a weight as a result

_GPU_ALIGNMENT = 16  # Triton kernels assume it of every argument
_TYPE_OF = operator.attrgetter("dtype", "device")  # the generated code checks sizes and strides, and not these
_FX_GLOBALS = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}


class KernelSet(NamedTuple):
    built_for: dict[str, str]
    read: Callable[[], bytes]  # a packed Build

    @classmethod
    def of(cls, build: "Build", description: Mapping[str, str]) -> "KernelSet":
        packed = build.pack()
        return cls({**description, _KERNEL_LAYOUT: _CURRENT_LAYOUT}, lambda: packed)

    def replaces(self, other: "KernelSet") -> bool:
        return other.built_for == self.built_for or other.built_for.get(_KERNEL_LAYOUT) == _UNSOUND_LAYOUT

    def misfit(self, devices: Iterable[torch.device] | None) -> str | None:
        """Why these kernels cannot run here, on a program with these devices."""
        described = dict(self.built_for)
        layout = described.pop(_KERNEL_LAYOUT, None)
        if (reason := machine.misfit(described, devices)) or layout == _CURRENT_LAYOUT:
            return reason
        return f"another release of graphpickle built them, with {_KERNEL_LAYOUT} {layout!r:.100}"


class Build(NamedTuple):
    """All that it takes to run a program without its graph, but for the weights."""

    signature: Signature
    weight_layouts: list[Layout]
    dimension_orders: list[tuple[int, ...]]  # of each input that varies, from the outermost in memory
    variants: list[Variant]

    def pack(self) -> bytes:
        """As tuples, so that the bytes do not depend on where our classes live."""
        signature = self.signature._replace(inputs=[tuple(form) for form in self.signature.inputs])  # type: ignore[misc]
        shared: Libraries = {}  # pickle stores a library once if the variants hold the same object

        def plain(wrapper: Wrapper) -> tuple[object, ...]:
            libraries = {digest: shared.setdefault(digest, entry) for digest, entry in wrapper.libraries.items()}
            return tuple(wrapper._replace(libraries=libraries))

        variants = [(variant[:-1], plain(variant.wrapper)) for variant in self.variants]
        return pickle.dumps((tuple(signature), self.weight_layouts, self.dimension_orders, variants), protocol=5)

    @classmethod
    def unpack(cls, data: bytes) -> "Build":
        """This runs whatever the data asks, as its kernels would."""
        parts, layouts, orders, variants = pickle.loads(data)
        signature = Signature(*parts)
        signature = signature._replace(inputs=[InputForm(*form) for form in signature.inputs])
        return cls(
            signature, layouts, orders, [Variant._make((*rest, Wrapper(*wrapper))) for rest, wrapper in variants]
        )


class Misfit(Exception):
    """Says why kernels cannot be used."""


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.dtype, tensor.device, tuple(tensor.shape), tensor.stride()


class _LoadedVariant:
    def __init__(self, variant: Variant) -> None:
        self._variant, self.updated = variant, variant.updated
        self.conditions = compile(variant.conditions, "<size conditions>", "eval")
        names: dict[str, Any] = dict(_FX_GLOBALS)
        exec(compile(variant.views or "", "<views>", "exec", dont_inherit=True), names)
        self._views = names.get("forward")
        self._call: Call

    @functools.cached_property
    def load_failure(self) -> str | None:
        """The first look at it loads the kernels."""
        try:
            self._call = load_wrapper(self._variant.wrapper)
        except Exception as error:  # the system's loader, Triton and the GPU's driver each have their own
            return f"they cannot be loaded here ({type(error).__name__}: {error!s:.300})"
        return None

    def __call__(self, arguments: list[Any], sizes: list[int]) -> Sequence[object]:
        results = self._call([*arguments, *(sizes[position] for position in self._variant.passed_sizes)])
        results = _with_own_memory(results, [*arguments, *self._variant.wrapper.constants.values()])
        return results if self._views is None else self._views(None, arguments, results)


def _with_own_memory(results: Sequence[object], others: Sequence[object]) -> list[object]:
    """Each result is a new tensor in the graph. Inductor may return any tensor that has the same values."""
    taken = {storage_identity(other) for other in others if isinstance(other, torch.Tensor)}
    owners = []
    for result in results:
        if isinstance(result, torch.Tensor) and result.layout is torch.strided:
            result = result.clone() if storage_identity(result) in taken else result
            taken.add(storage_identity(result))
        owners.append(result)
    return owners


class Kernels:
    """A Build with its weights. Raises Misfit if it cannot be loaded, or does not take them."""

    def __init__(self, build: Build, weights: Weights) -> None:
        self.signature, self.checker = build.signature, InputChecker(build.signature)
        self._layouts, self._orders = build.weight_layouts, build.dimension_orders
        self._weight_types = [layout[:2] for layout in self._layouts]
        self._variants = list(map(_LoadedVariant, build.variants))
        self._bind(weights)
        # A server may never need the kernels for sizes of 1, so those wait for their first call.
        if reason := self._weight_misfit or self._variants[0].load_failure:
            raise Misfit(reason)

    def with_weights(self, weights: Weights) -> "Kernels":
        """A copy, since another thread may be between checking the old weights and using them."""
        kernels = copy.copy(self)
        kernels._bind(weights)
        return kernels

    def _bind(self, weights: Weights) -> None:
        self._weights = [weights[key] for key in self.signature.weights]
        reasons = map(_weight_misfit, self.signature.weights, self._weights, self._layouts)
        self._weight_misfit = next(filter(None, reasons), None)

    def select(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], Sequence[object]]:
        """What runs the kernels on these inputs, for which the program holds. Raises Misfit if they cannot."""
        if self._weight_misfit:
            raise Misfit(self._weight_misfit)
        if is_intercepted():
            raise Misfit("a dispatch mode, a function transform or a tracer is active")
        if not all(is_plain(value) if isinstance(value, torch.Tensor) else type(value) is int for value in inputs):
            raise Misfit("an input is not an ordinary tensor with data")
        if list(map(_TYPE_OF, self._weights)) != self._weight_types:  # `model.half()` changes them in place
            raise Misfit("a weight has been given another dtype or device")
        sizes = flat_sizes(inputs)
        names = {**GUARD_GLOBALS, "L": {f"t{position}": size for position, size in enumerate(sizes)}}
        variant = next((variant for variant in self._variants if eval(variant.conditions, names)), None)
        if variant is None:
            raise Misfit("the compiler assumed other sizes than those of these inputs")
        if variant.load_failure:
            raise Misfit(variant.load_failure)
        if variant.updated and shares_memory([*self._weights, *inputs], variant.updated):
            raise Misfit("a tensor that the program updates shares its memory with another")
        return functools.partial(self._run, variant, sizes)

    def _run(self, variant: _LoadedVariant, sizes: list[int], inputs: Sequence[Any]) -> Sequence[object]:
        given = [*self._weights, *inputs]
        arguments = [*self._weights, *map(in_order, inputs, self._orders)]
        outputs = variant(arguments, sizes)
        for position in variant.updated:
            if arguments[position] is given[position]:
                torch.autograd.graph.increment_version(given[position])
            else:
                given[position].copy_(arguments[position])
        return outputs


def _weight_misfit(key: str, weight: torch.Tensor, layout: Layout) -> str | None:
    if not (has_memory(weight) and _is_aligned(weight)):
        return f"the weight {key!r} is not an ordinary tensor with data"
    if layout_of(weight) != layout:
        return f"they take the weight {key!r} as {layout}, and it is {layout_of(weight)}"
    return None


def _is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or not tensor.data_ptr() % _GPU_ALIGNMENT


def in_order(value: Any, order: tuple[int, ...]) -> Any:
    if not isinstance(value, torch.Tensor) or (value.permute(order).is_contiguous() and _is_aligned(value)):
        return value
    with torch.inference_mode(False):  # so that the copy counts its updates
        ordered = torch.empty_permuted(value.shape, order, dtype=value.dtype, device=value.device)
    return ordered.copy_(value)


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
