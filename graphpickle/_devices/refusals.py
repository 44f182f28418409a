"""What cannot be moved faithfully. All of it is found on the tables, and listed in one error."""

from collections.abc import Iterator

import torch

from graphpickle._devices import autocast, presence
from graphpickle._devices.arguments import legacy_type
from graphpickle._devices.backends import backend_of, is_at_home, kind_of
from graphpickle._devices.calls import OPERATOR_PREFIX, Invocation, overloads_behind
from graphpickle._devices.examples import Examples, flattened
from graphpickle._devices.moves import Moves
from graphpickle._devices.rules.table import find_rule, schema_of
from graphpickle._devices.survey import functions_in, home_of
from graphpickle._devices.torch_private import operators
from graphpickle._format import schema
from graphpickle._format.tables import META, Tables
from graphpickle.errors import DeviceError, Phrase

_CASTS = {"double": "float64", "cdouble": "complex128"}
_HOST_ONLY_VALUES = {schema.Quantized: "a quantized tensor", schema.Mkldnn: "an mkldnn tensor"}


def refusal(problems: list[str], moves: Moves) -> DeviceError:
    route = ", ".join(f"from {old} to {new}" for old, new in sorted(moves.crossings))
    return DeviceError(
        f"the payload cannot be moved {route} faithfully:",
        details=problems,
        remedy="Load it on the type of device that it was saved on, save it before it is lowered, "
        "or translate an operator with graphpickle.device_rule.",
    )


def describe_node(graph: int, graphs: int, node: str, function: str) -> str:
    place = f"graph {graph + 1} of {graphs}, " if graphs > 1 else ""
    return f"{place}node {node!r}" + (f" ({function.removeprefix(OPERATOR_PREFIX)})" if function else "")


class Refusals:
    def __init__(self, tables: Tables, calls: list[Invocation], examples: Examples, moves: Moves, fake: bool) -> None:
        self._tables, self._calls, self._examples, self._moves, self._fake = tables, calls, examples, moves, fake
        self._turned_on = {autocast.autocast_kind(call) or "" for call in calls if autocast.turns_on(call)}
        self._lacking: dict[tuple[str, str], bool] = {}

    def problems(self) -> list[str]:
        return [*self._of_nodes(), *dict.fromkeys([*self._of_tensors(), *self._of_values()])]

    def _of_nodes(self) -> Iterator[str]:
        tables = self._tables
        by_call = list(map(self._of_call, self._calls))
        asks_dtypes = not all(backend_of(new).is_complete for _, new in self._moves.crossings)
        forms = {form.graph for call in tables.calls if (form := tables.view_as(call.public_form, schema.GraphValue))}
        for index, graph in enumerate(tables.graphs):
            for position, call in enumerate(graph.calls if index not in forms else ()):
                problem = by_call[call] or (asks_dtypes and self._of_dtypes(index, position, self._calls[call]))
                if problem:
                    name = describe_node(index, len(tables.graphs), graph.names[position], self._calls[call].name)
                    yield Phrase(name, ": ", problem)

    def _of_call(self, call: Invocation) -> str | None:
        if not call.name:
            return None
        own, *given = functions_in(call)
        if found := find_rule(own, self._moves):
            overload = schema_of(own)
            if found.rule.objection is None or overload is None:
                return None
            try:
                positional, options = operators.bind(overload, call.args, call.kwargs)
            except TypeError as error:
                return str(error)
            return found.rule.objection(positional, options)
        for name in given if call.method != "type" else ():
            if find_rule(name, self._moves) or self._of_function(name):
                return f"it wraps {name.removeprefix(OPERATOR_PREFIX)}, which cannot be translated inside it"
        if own == "torch.Tensor":  # As a constructor it is torch.FloatTensor; as an argument, a mere class.
            own = "torch.FloatTensor"
        return self._of_function(own) or autocast.autocast_problem(call, self._moves, self._turned_on)

    def _of_function(self, name: str) -> str | None:
        legacy = legacy_type(name)
        home = legacy.kind if legacy else home_of(name)
        overloads = overloads_behind(name)
        for old, new in sorted(self._moves.crossings):
            if is_at_home(home, old):
                what = "a Triton kernel" if "triton" in name else "it"
                return f"{what} works only on {old}"
            if home is None and overloads and not any(_reaches(overload, old, new) for overload in overloads):
                return f"it has no kernel for {new}"
        return None

    def _of_dtypes(self, graph: int, position: int, call: Invocation) -> str | None:
        examples = flattened(self._examples.at(graph, position))
        used = [(example.device, example.dtype) for example in examples]
        if not examples:  # What the call asks for is then all that there is to go by.
            legacy = [found.dtype for found in map(legacy_type, call.args) if found]
            given = [value for value in (*call.args, *call.kwargs.values(), *legacy) if isinstance(value, torch.dtype)]
            dtypes = [*(str(dtype).removeprefix("torch.") for dtype in given), _CASTS.get(call.method or "")]
            used = [(old, dtype) for old, _ in self._moves.crossings for dtype in dtypes if dtype]
        return next(filter(None, (self._lack(device, dtype) for device, dtype in used)), None)

    def _lack(self, device: str, dtype: str) -> str | None:
        if (device, dtype) not in self._lacking:
            lacks = self._moves.crosses(device) and presence.lacks_dtype(self._moves(device), dtype, fake=self._fake)
            self._lacking[device, dtype] = lacks
        return f"{kind_of(self._moves(device))} has no {dtype}" if self._lacking[device, dtype] else None

    def _of_tensors(self) -> Iterator[str]:
        tables, moves = self._tables, self._moves
        supplied = {tables.tensor_storages[~x] for _, x in tables.externals or () if type(x) is int and x < 0}
        for tensor in range(tables.structure_lengths["tensor_layouts"]):
            storage, kind = tables.tensor_storages[tensor], tables.tensor_storage_kind(~tensor)
            if lack := self._lack(kind.device, tables.tensor_layout(~tensor).dtype):
                yield f"a stored tensor: {lack}"
            if kind.source == META and moves.crosses("meta") and not self._fake and storage not in supplied:
                yield Phrase("a stored tensor is on meta, so it has no data to move; pass ", presence.AS_FAKE)

    def _of_values(self) -> Iterator[str]:
        tables, moves = self._tables, self._moves
        for _, generator in tables.each(schema.Generator):
            device = tables.view_as(generator.device, schema.Device)
            if device and moves.crosses(device.name):
                yield "a torch.Generator: its state means nothing to another type of device"
        if self._fake:  # Nothing below holds data then, so nothing can be misread.
            return
        lacking = [new for _, new in moves.crossings if not _has_sparse(new)]
        if lacking and any(tables.each(schema.Sparse)):
            yield f"a sparse tensor: {min(lacking)} has no sparse kernels"
        if not moves.crosses("cpu"):
            return
        for _, packed in tables.each(schema.ScriptObject):
            if "quantized" in str(packed.class_name):
                yield f"a {packed.class_name}: its weights are packed for the CPU"
        for kind, description in _HOST_ONLY_VALUES.items():
            if any(tables.each(kind)):
                yield f"{description}: its kernels are the CPU's"


def _has_sparse(kind: str) -> bool:
    return backend_of(kind).is_complete or operators.has_sparse(kind)


def _reaches(overload: operators.Overload, old: str, new: str) -> bool:
    """A backend that cannot be asked is taken to have what the CPU has, since plug-ins fall back on it."""
    known = operators.runs_on(overload, new)
    if known is None:
        known = new == "cuda" or operators.runs_on(overload, "cpu")
    # An operator with no kernel on either side, such as one that only has a fake, loses nothing by the move.
    has_none = not known and old == "cpu" and not operators.runs_on(overload, old)
    return bool(known) or has_none
