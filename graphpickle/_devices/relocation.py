"""One move of a payload: checked and begun on the tables, and finished on the few decoded nodes that it concerns."""

from collections.abc import Callable
from typing import NamedTuple

from torch import fx
from torch.fx.node import Argument

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.graphs.nodes import GraphReader
from graphpickle._devices import arguments, autocast, presence, strides, transfers
from graphpickle._devices.calls import Invocation, call_of_row, device_values, overloads_behind
from graphpickle._devices.examples import Examples, Recorded, flattened
from graphpickle._devices.refusals import Refusals, describe_node, refusal
from graphpickle._devices.rules.building import Translate
from graphpickle._devices.rules.table import find_rule, schema_of
from graphpickle._devices.survey import Survey
from graphpickle._devices.torch_private.operators import Overload
from graphpickle._devices.translation import Translation
from graphpickle._format import schema
from graphpickle._format.tables import Tables
from graphpickle.errors import DeviceError, Phrase
from graphpickle.options import Limits


class _Plan(NamedTuple):
    translate: Translate
    schema: Overload | None = None
    destination: str = ""


class Relocation:
    """`described` is `tables` with the metadata, which the caller may not have asked for."""

    def __init__(
        self, tables: Tables, described: Tables, request: str | dict[str, str], limits: Limits, *, fake: bool
    ) -> None:
        self._tables = tables
        self._calls = [call_of_row(tables, row) for row in tables.calls]
        self._limits, self._node_count = limits, sum(len(graph.names) for graph in tables.graphs)
        self._examples = Examples(described)
        survey = Survey(described, self._calls)
        self._accelerator, self._moves = survey.accelerator, survey.moves(request)
        for _, kind in self._moves.crossings:
            presence.require_known(kind)
        if self._moves.crossings:
            problems = Refusals(described, self._calls, self._examples, self._moves, fake).problems()
            if problems:
                raise refusal(problems, self._moves)
        self._unregistered = self._calls_where(self._is_known_only_by_its_rule)

    def move_tables(self) -> None:
        tables, moves = self._tables, self._moves
        tables.storage_kinds[:] = [kind._replace(device=moves(kind.device)) for kind in tables.storage_kinds]
        for operand, device in device_values(tables).items():
            tables.values[operand] = (schema.Device.tag, moves(device))
        # Until `finish` replaces them these pass for method calls, whose targets need not be looked up.
        for index in self._unregistered:
            tables.calls[index] = tables.calls[index]._replace(op="call_method", target=self._calls[index].name)

    def finish(self, decoder: Decoder) -> None:
        """A string is shared with whatever else spells it, so those that mean devices are moved node by node."""
        moves = self._moves
        spelled = self._calls_where(self._has_device_argument)
        regions = self._calls_where(autocast.concerns_autocast)
        copies = self._calls_where(transfers.is_transfer) if self._calls_where(transfers.writes_in_place) else set()
        recast = self._autocast_differences()
        suspects = recast.keys() | self._calls_where(self._may_need_translation)
        problems: list[str] = []
        for index, (_, nodes) in enumerate(decoder.part(GraphReader).graphs):
            calls = dict(zip(nodes, self._tables.graphs[index].calls, strict=True))
            for node in _among(calls, spelled):
                arguments.move_arguments(node, moves, self._accelerator)
            autocast.move_autocast(_among(calls, regions), moves)
            if not _among(calls, copies | suspects):
                continue
            examples = {node: self._examples.at(index, position) for position, node in enumerate(nodes)}
            for node in _among(calls, copies):
                source = examples[node.all_input_nodes[0]] if node.all_input_nodes else None
                if transfers.joins_devices(self._calls[calls[node]], source, examples[node], moves):
                    transfers.keep_copying(node)
            observed = strides.observed(nodes, [self._calls[call].name for call in calls.values()])
            for node in _among(calls, suspects):
                call, name = calls[node], self._calls[calls[node]].name
                plan = self._plan(node, name, examples, node in observed, recast.get(call))
                place = describe_node(index, len(self._tables.graphs), node.name, name)
                if problem := self._translate(node, place, examples, plan, can_stay=call not in self._unregistered):
                    problems.append(Phrase(place, ": ", problem))
        if problems:
            raise refusal(problems, moves)

    def _calls_where(self, holds: Callable[[Invocation], bool]) -> set[int]:
        return {index for index, call in enumerate(self._calls) if call.name and holds(call)}

    def _has_device_argument(self, call: Invocation) -> bool:
        if arguments.named_devices(call, self._accelerator) or arguments.pins_memory(call):
            return True
        return self._moves.crosses("cpu") and arguments.uses_default_device(call)

    def _is_known_only_by_its_rule(self, call: Invocation) -> bool:
        """As an NPU's operators are on a machine without torch_npu. A rule of the user's expects a schema."""
        found = find_rule(call.name, self._moves)
        return found is not None and found.rule.knows_schema and not overloads_behind(call.name)

    def _may_need_translation(self, call: Invocation) -> bool:
        return bool(self._moves.crossings and (find_rule(call.name, self._moves) or strides.may_vary(call.name)))

    def _autocast_differences(self) -> dict[int, bool]:
        """The calls that autocast covers on just one side of the move, and whether that is the saved side."""
        turned_on = {autocast.autocast_kind(call) for call in self._calls if autocast.turns_on(call)}
        differences = {}
        for old, new in sorted(self._moves.crossings):
            for index, call in enumerate(self._calls if old in turned_on else ()):
                was_covered = autocast.is_covered(call, old)
                if was_covered != autocast.is_covered(call, new):
                    differences[index] = was_covered
        return differences

    def _plan(
        self, node: fx.Node, name: str, examples: dict[fx.Node, Recorded], is_observed: bool, was_covered: bool | None
    ) -> _Plan | None:
        involved = [example for used in (node, *node.all_input_nodes) for example in flattened(examples.get(used))]
        if involved and not any(self._moves.crosses(example.device) for example in involved):
            return None
        if found := find_rule(name, self._moves):
            return _Plan(found.rule.translate, schema_of(name), found.destination)
        if not node.all_input_nodes:
            return None
        repeat = _same_call(node)
        if was_covered is not None:
            translate = autocast.with_saved_dtype(node, examples, repeat, was_covered=was_covered)
            if translate is not None:
                return _Plan(translate)
        if is_observed and strides.may_vary(name) and strides.could_differ(node, examples):
            return _Plan(repeat)
        return None

    def _translate(
        self, node: fx.Node, place: str, examples: dict[fx.Node, Recorded], plan: _Plan | None, *, can_stay: bool
    ) -> str | None:
        """Returns why the node is refused, if it is."""
        if plan is None:
            return None if can_stay else "it stays on its device, and its operator is not registered here"
        try:
            self._node_count += Translation(node, examples, plan.destination).apply(plan.translate, plan.schema)
        except DeviceError as error:
            return error.message(error.details, error.remedy)
        except Exception as error:  # The rule may be the user's, and the payload's arguments may be anything.
            raise refusal([f"{place}: its rule failed with {type(error).__name__}: {error}"], self._moves) from error
        self._limits.enforce("max_nodes", self._node_count)
        return None


def _among(calls: dict[fx.Node, int], chosen: set[int]) -> list[fx.Node]:
    return [node for node, call in calls.items() if call in chosen] if chosen else []


def _same_call(node: fx.Node) -> Callable[..., fx.Proxy]:
    def repeat(*args: Argument, **kwargs: Argument) -> fx.Proxy:
        values: list[object] = []
        fx.node.map_aggregate((args, kwargs), values.append)
        tracer = next(value.tracer for value in values if isinstance(value, fx.Proxy))
        return tracer.create_proxy(node.op, node.target, args, kwargs)

    return repeat
