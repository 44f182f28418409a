"""Caching one graph that Dynamo has traced. A hit skips AOTAutograd, Inductor and the kernel compiler."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.artifacts import StoredGraph
from graphpickle.cache.compile.job import Job, brief
from graphpickle.cache.compile.torch_private import backends, listing
from graphpickle.cache.compile.torch_private.listing import LiveTensor
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.describe import Describer
from graphpickle.cache.keys.environment import KEY_SCHEME
from graphpickle.cache.keys.indexes import GIVEN, Parts
from graphpickle.cache.keys.origins import digest
from graphpickle.cache.keys.probes import Prober
from graphpickle.cache.keys.reads import Reads
from graphpickle.cache.keys.torch_private import operators, state, values
from graphpickle.cache.keys.variants import Variants
from graphpickle.cache.keys.watching import Watcher
from graphpickle.cache.stores.store import Found
from graphpickle.errors import GraphPickleError

log = logging.getLogger("graphpickle.cache")

_SIZES = "sizes"
_GRAPH = "the graph"


@dataclasses.dataclass
class CompiledGraph:
    """What became of a graph, for the frame around it."""

    run: Callable[..., Any]
    live: list[LiveTensor]
    name: str | None = None
    """That of its entry, if it has one."""
    probes: Parts = dataclasses.field(default_factory=dict)
    """What its entry depends on besides the graph."""
    codes: set[CodeType] = dataclasses.field(default_factory=set)
    """The user's code that the graph holds."""
    mutates_inputs: bool = False
    seconds: float = 0.0
    """How long it took to compile, now or once."""
    was_loaded: bool = False
    reasons: list[str] | None = None
    """Why it was looked up in vain."""
    difference: str | None = None
    """How it differs from the entry that was to be verified."""


class GraphLookup:
    """`before_building` is told the reasons of a miss, and may raise. `expected` names an entry to verify."""

    def __init__(
        self,
        job: Job,
        label: str,
        graph: torch.fx.GraphModule,
        inputs: list[Any],
        before_building: Callable[[list[str]], None],
        expected: str | None = None,
    ) -> None:
        self._job, self._label, self._graph, self._inputs = job, label, graph, inputs
        self._before_building, self._expected = before_building, expected
        self._prober = Prober(Describer())
        self._live: list[LiveTensor] = []
        self._lines: list[str] = []
        self._difference: str | None = None

    def obtain(self) -> CompiledGraph:
        try:
            variants = self._variants()
        except (Uncacheable, GraphPickleError) as error:
            self._before_building([f"it cannot be cached: {brief(error)}"])
            self._job.say_once(self._label, f"has a graph that is compiled but not cached: {brief(error)}")
            return CompiledGraph(self._bound(self._job.backend(self._graph, self._inputs)), self._live)
        found = self._load(variants)
        if found is None:
            self._before_building(variants.reasons)
            found = self._build(variants)
        found.run, found.difference = self._bound(found.run), self._difference
        found.codes |= self._prober.reaches[GIVEN, _GRAPH].codes
        return found

    def _bound(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        return listing.bound_to(compiled, [live.tensor for live in self._live])

    def _variants(self) -> Variants:
        job, prober = self._job, self._prober
        job.backend.require_storable(self._graph)
        self._graph, self._live = listing.with_live_tensors_as_inputs(self._graph)
        self._inputs = [*self._inputs, *(live.tensor for live in self._live)]
        job.give_surroundings(prober)
        with values.outside_modes(), prober.giving(_GRAPH):
            has_own_passes = job.backend.name is None or self._reaches_users_code()
            self._lines = listing.graph_lines(self._graph, prober.describe, with_stacks=has_own_passes)
            self._lines += listing.input_lines(self._inputs, prober.describe)
        prober.kinds[_SIZES] = lambda conditions: str(backends.sizes_satisfy(conditions, self._inputs))
        return Variants(job.policy.store, artifacts.KIND, self._label, digest(repr((KEY_SCHEME, self._lines))), prober)

    def _reaches_users_code(self) -> bool:
        return any(reach.codes for reach in self._prober.reaches.values())

    def _load(self, variants: Variants) -> CompiledGraph | None:
        for name, found in self._candidates(variants):
            try:
                stored: StoredGraph = artifacts.unpack(found.body)
            except Exception as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %r", self._label, error)
                continue
            if self._job.policy.verify and (difference := self._difference_from(stored)):
                self._difference = self._difference or difference
                if stored.lines == self._lines:  # It would be found again.
                    variants.withdraw(name)
                continue
            try:
                run = load_graph(self._job, name, stored)
            except Exception as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %r", self._label, error)
                continue
            backends.guard_sizes(stored.conditions, self._inputs)
            return CompiledGraph(
                run, self._live, name, stored.probes, set(), stored.mutates_inputs, stored.seconds, True
            )
        return None

    def _candidates(self, variants: Variants) -> Iterator[tuple[str, Found]]:
        if self._expected:
            yield from (
                (self._expected, found) for found in self._job.policy.store.copies(self._expected, artifacts.KIND)
            )
        yield from ((match.name, match.found) for match in variants.search())

    def _difference_from(self, stored: StoredGraph) -> str | None:
        difference = _first_difference(stored.lines, self._lines)
        if difference or stored.aten_lines is None:
            return difference
        return _first_difference(stored.aten_lines, listing.aten_lines(self._graph, self._inputs))

    def _build(self, variants: Variants) -> CompiledGraph:
        job, graph, inputs, reads = self._job, self._graph, self._inputs, Reads(self._prober)
        reads.calls(graph)
        runs_users_code = bool(self._prober.reaches[GIVEN, _GRAPH].codes) or any(
            map(operators.is_custom, reads.operators)
        )
        # Watching slows a compiler down, so it is left out where only torch's own code can run, and on one rank.
        watch = runs_users_code or state.is_distributed() or self._reaches_users_code()
        overlap_guards, other_guards = backends.count_overlap_guards(), backends.guards_beyond_sizes(inputs)
        started = time.perf_counter()
        with Watcher(reads).watching() if watch else contextlib.nullcontext():
            aten_lines = listing.aten_lines(graph, inputs) if runs_users_code and job.backend.traces_further else None
            compiled = job.backend.compile_storable(graph, inputs)
        seconds = time.perf_counter() - started
        built = CompiledGraph(compiled, self._live, seconds=seconds, reasons=variants.reasons)
        built.codes, built.mutates_inputs = set(reads.executed), backends.mutates_inputs()
        try:
            with values.outside_modes():
                form = backends.storable_form(compiled)
                if backends.depends_on_threads(form, graph):
                    reads.add(("number of threads", ""))
                built.probes = reads.finish()
                _refuse_copies(backends.constants_in(form), reads)
                conditions, result = backends.size_conditions(inputs), artifacts.pack_result(form)
                artifacts.unpack_result(result, job.backend)  # An entry must load.
            stored = StoredGraph(
                result, conditions, built.probes, built.mutates_inputs, self._lines, aten_lines, seconds
            )
            # Only a frame's key covers such guards, so then only a frame may lead to the entry.
            listed = (overlap_guards, other_guards) == (
                backends.count_overlap_guards(),
                backends.guards_beyond_sizes(inputs),
            )
            parts = {**built.probes, (_SIZES, conditions): "True"}
            built.name = variants.add(parts, artifacts.pack(stored), listed=listed)
            job.policy.loaded[built.name] = built.run = lambda *args: compiled(*args)
        except Exception as error:  # Failing to store a result is no reason to lose it.
            job.say_once(self._label, f"is compiled but not cached: {brief(error)}")
        return built


def load_graph(job: Job, name: str, stored: StoredGraph) -> Callable[..., Any]:
    run = job.policy.loaded.get(name)
    if run is None:
        with values.outside_modes():
            run = job.policy.loaded[name] = artifacts.unpack_result(stored.result, job.backend)
    return run


def _refuse_copies(constants: list[torch.Tensor], reads: Reads) -> None:
    """Code that the backend ran may have put a live tensor into the result."""
    tensors = [item for item in reads.reach().left_out if isinstance(item, torch.Tensor)]
    live = {id(tensor.untyped_storage()) for tensor in tensors}
    if any(id(constant.untyped_storage()) in live for constant in constants):
        raise Uncacheable("its compiled code holds a live tensor, which a hit could only copy")


def _first_difference(stored: list[str], fresh: list[str]) -> str | None:
    for old, new in itertools.zip_longest(stored, fresh, fillvalue="nothing"):
        if old != new:
            return f"the entry has `{old}` where the trace has `{new}`"
    return None
