"""One move of a payload: checked and begun on the tables, and finished on the few decoded nodes that it concerns."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.graphs.nodes import GraphReader
from graphpickle._devices import arguments, autocast, autocast_dtypes, presence, strides, transfers
from graphpickle._devices.calls import Call, call_of_node, calls_in
from graphpickle._devices.examples import Examples, flattened
from graphpickle._devices.refusals import Refusals, describe_node, refusal
from graphpickle._devices.rules.table import find_rule, schema_of
from graphpickle._devices.survey import Survey
from graphpickle._devices.translation import Translation
from graphpickle._format.tables import Tables
from graphpickle.errors import DeviceError
from graphpickle.options import Limits


class _Plan(NamedTuple):
    translate: Callable[..., Any]
    schema: Any = None
    destination: str = ""


class Relocation:
    """`described` is `tables` with the metadata, which the caller may not have asked for."""

    def __init__(
        self, tables: Tables, described: Tables, request: str | dict[str, str], limits: Limits, *, fake: bool
    ) -> None:
        self._tables, self._calls = tables, calls_in(tables)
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

    def move_tables(self) -> None:
        tables, moves = self._tables, self._moves
        tables.storage_kinds[:] = [kind._replace(device=moves(kind.device)) for kind in tables.storage_kinds]
        tables.values[:] = [("device", moves(entry[1])) if entry[0] == "device" else entry for entry in tables.values]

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
                if plan := self._plan(node, examples, node in observed, recast.get(calls[node])):
                    problems += self._translate(index, node, examples, plan)
        if problems:
            raise refusal(problems, moves)

    def _calls_where(self, holds: Callable[[Call], Any]) -> set[int]:
        return {index for index, call in enumerate(self._calls) if call.name and holds(call)}

    def _has_device_argument(self, call: Call) -> bool:
        if arguments.named_devices(call, self._accelerator) or arguments.pins_memory(call):
            return True
        return self._moves.crosses("cpu") and arguments.uses_default_device(call)

    def _may_need_translation(self, call: Call) -> bool:
        return bool(self._moves.crossings and (find_rule(call.name, self._moves) or strides.may_vary(call.name)))

    def _autocast_differences(self) -> dict[int, bool]:
        """The calls that autocast covers on just one side of the move, and whether that is the saved side."""
        turned_on = {autocast.autocast_kind(call) for call in self._calls if autocast.turns_on(call)}
        return {
            index: covered[0]
            for old, new in sorted(self._moves.crossings)
            if old in turned_on
            for index, call in enumerate(self._calls)
            if sum(covered := autocast_dtypes.coverage(call, old, new)) == 1
        }

    def _plan(
        self, node: fx.Node, examples: dict[fx.Node, Any], is_observed: bool, was_covered: bool | None
    ) -> _Plan | None:
        involved = [example for used in (node, *node.all_input_nodes) for example in flattened(examples.get(used))]
        if involved and not any(self._moves.crosses(example.device) for example in involved):
            return None
        name = call_of_node(node).name
        if found := find_rule(name, self._moves):
            return _Plan(found[0].translate, schema_of(name), found[1])
        if not node.all_input_nodes:
            return None
        repeat = _same_call(node)
        if was_covered is not None and (
            rule := autocast_dtypes.with_saved_dtype(node, examples, repeat, was_covered=was_covered)
        ):
            return _Plan(rule)
        return (
            _Plan(repeat) if is_observed and strides.may_vary(name) and strides.could_differ(node, examples) else None
        )

    def _translate(self, graph: int, node: fx.Node, examples: dict[fx.Node, Any], plan: _Plan) -> list[str]:
        """Returns why the node's rule refused it, if it did."""
        place = describe_node(graph, len(self._tables.graphs), node.name, call_of_node(node).name)
        try:
            self._node_count += Translation(node, examples, plan.destination).apply(plan.translate, plan.schema)
        except DeviceError as error:
            return [f"{place}: {error}"]
        except Exception as error:  # The rule may be the user's, and the payload's arguments may be anything.
            raise refusal([f"{place}: its rule failed with {type(error).__name__}: {error}"], self._moves) from error
        self._limits.enforce("max_nodes", self._node_count)
        return []


def _among(calls: dict[fx.Node, int], chosen: set[int]) -> list[fx.Node]:
    return [node for node, call in calls.items() if call in chosen] if chosen else []


def _same_call(node: fx.Node) -> Callable[..., Any]:
    def repeat(*args: Any, **kwargs: Any) -> fx.Proxy:
        values: list[Any] = []
        fx.node.map_aggregate((args, kwargs), values.append)
        tracer = next(value.tracer for value in values if isinstance(value, fx.Proxy))
        return tracer.create_proxy(node.op, node.target, args, kwargs)

    return repeat
