"""One move of a payload: checked and begun on the tables, and finished on the few decoded nodes that it concerns."""

from collections.abc import Callable
from typing import Any

from torch import fx

from graphpickle._codec.decoder import Decoder
from graphpickle._codec.graphs import GraphReader
from graphpickle._devices import arguments, autocast, presence, strides, transfers
from graphpickle._devices.calls import Call, call_of_node, calls_in
from graphpickle._devices.examples import Examples, flattened
from graphpickle._devices.refusals import Refusals, describe_node, refusal
from graphpickle._devices.rules import find_rule, schema_of
from graphpickle._devices.survey import Survey
from graphpickle._devices.translation import Translation
from graphpickle._format.tables import Tables
from graphpickle.errors import DeviceError
from graphpickle.options import Limits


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
        ruled = self._calls_where(lambda call: find_rule(call.name, moves))
        varying = self._calls_where(lambda call: moves.crossings and strides.may_vary(call.name))
        problems: list[str] = []
        for index, (_, nodes) in enumerate(decoder.part(GraphReader).graphs):
            calls = dict(zip(nodes, self._tables.graphs[index].calls, strict=True))
            for node in _among(calls, spelled):
                arguments.move_arguments(node, moves, self._accelerator)
            autocast.move_autocast(_among(calls, regions), moves)
            if not _among(calls, copies | ruled | varying):
                continue
            examples = {node: self._examples.at(index, position) for position, node in enumerate(nodes)}
            for node in _among(calls, copies):
                if transfers.joins_devices(self._calls[calls[node]], examples.get(node.args[0]), examples[node], moves):
                    transfers.keep_copying(node)
            observed = strides.observed(nodes, [self._calls[call].name for call in calls.values()])
            for node in _among(calls, ruled | varying):
                if calls[node] in ruled or (node in observed and strides.could_differ(node, examples)):
                    problems += self._translate(index, node, examples)
        if problems:
            raise refusal(problems, moves)

    def _calls_where(self, holds: Callable[[Call], Any]) -> set[int]:
        return {index for index, call in enumerate(self._calls) if call.name and holds(call)}

    def _has_device_argument(self, call: Call) -> bool:
        if arguments.named_devices(call, self._accelerator) or arguments.pins_memory(call):
            return True
        return self._moves.crosses("cpu") and arguments.uses_default_device(call)

    def _translate(self, graph: int, node: fx.Node, examples: dict[fx.Node, Any]) -> list[str]:
        """Returns why the node's rule refused it, if it did."""
        involved = [example for used in (node, *node.all_input_nodes) for example in flattened(examples.get(used))]
        if involved and not any(self._moves.crosses(example.device) for example in involved):
            return []
        name = call_of_node(node).name
        place = describe_node(graph, len(self._tables.graphs), node.name, name)
        found = find_rule(name, self._moves)
        translate, schema = (found[0].translate, schema_of(name)) if found else (_same_call(node), None)
        try:
            self._node_count += Translation(node, examples, found[1] if found else "").apply(translate, schema)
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
        tracer = next(value.tracer for value in (*args, *kwargs.values()) if isinstance(value, fx.Proxy))
        return tracer.create_proxy(node.op, node.target, args, kwargs)

    return repeat
