"""The flat calling convention that a program's graph and its kernels share, and the checks on a call's inputs.

Either takes the weights and then the inputs that can vary, and returns the outputs that can vary.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphpickle.errors import UsageError

TENSOR, SIZE, CONSTANT = "tensor", "size", "constant"
GUARD_GLOBALS = {"math": math, "inf": math.inf, "torch": torch}

_EXPORT_AGAIN = "Pass inputs like those that it was exported with, or export it again"


class InputForm(NamedTuple):
    name: str
    kind: str
    expected: Any  # a tensor's dtype, device and number of dimensions; or the constant


class Signature(NamedTuple):
    weights: list[str]  # keys of the program's state_dict or constants
    inputs: list[InputForm]
    guards: list[tuple[str, str]]  # an expression over `args`, and the same in the inputs' own names
    constant_outputs: dict[int, object]  # by position, in order

    def with_constants(self, outputs: Sequence[object]) -> list[object]:
        merged = list(outputs)
        for position, value in self.constant_outputs.items():
            merged.insert(position, value)
        return merged


class InputChecker:
    def __init__(self, signature: Signature) -> None:
        self._forms = signature.inputs
        self._guards = [
            (compile(expression, "<input guard>", "eval"), message) for expression, message in signature.guards
        ]

    def varying(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs that are not constants, if the program holds for them."""
        for form, value in zip(self._forms, inputs, strict=True):
            if problem := _difference(form, value):
                raise UsageError(f"the input {form.name} {problem}", remedy=f"{_EXPORT_AGAIN}.")
        names = {**GUARD_GLOBALS, "args": inputs}
        for guard, message in self._guards:
            if not eval(guard, names):
                given = ", ".join(
                    f"{form.name} is {tuple(value.shape) if form.kind == TENSOR else value}"
                    for form, value in zip(self._forms, inputs, strict=True)
                    if form.kind != CONSTANT and form.name in message
                )
                raise UsageError(
                    f"the program needs {message}, but {given}", remedy=f"{_EXPORT_AGAIN} with wider dynamic_shapes."
                )
        return [value for form, value in zip(self._forms, inputs, strict=True) if form.kind != CONSTANT]


def _difference(form: InputForm, value: Any) -> str | None:
    if form.kind == CONSTANT:
        is_same = type(value) is type(form.expected) and repr(value) == repr(form.expected)  # exact for NaN and -0.0
        return None if is_same else f"is {value!r:.100}, and the program holds only for {form.expected!r}"
    if not isinstance(value, torch.Tensor if form.kind == TENSOR else int | torch.SymInt):
        return f"is a {type(value).__name__}, not {'a tensor' if form.kind == TENSOR else 'an int'}"
    if isinstance(value, torch.Tensor) and (found := (value.dtype, value.device, value.dim())) != form.expected:
        return "is {} on {} with {} dimensions, not {} on {} with {}".format(*found, *form.expected)
    return None
