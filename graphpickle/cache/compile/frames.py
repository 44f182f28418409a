"""Caching what Dynamo makes of one frame. A hit runs neither Dynamo nor a compiler."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphpickle._collector import without_collector
from graphpickle._torch.modes import keeping_switches
from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.artifacts import StoredFrame
from graphpickle.cache.compile.frame_keys import FrameKey, recipe_of
from graphpickle.cache.compile.graphs import CompiledGraph, GraphLookup, load_graph
from graphpickle.cache.compile.job import Job, brief
from graphpickle.cache.compile.torch_private import hooking, listing
from graphpickle.cache.compile.torch_private.backends import BackendStandIn
from graphpickle.cache.compile.torch_private.bytecode import Bytecode
from graphpickle.cache.compile.torch_private.guard_tree import build_guards
from graphpickle.cache.compile.torch_private.hooking import Frame, Outcome
from graphpickle.cache.compile.torch_private.recording import Recording
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.indexes import Parts
from graphpickle.cache.keys.reads import Reads
from graphpickle.cache.keys.torch_private import state
from graphpickle.cache.keys.variants import Match
from graphpickle.cache.keys.watching import profiling
from graphpickle.errors import CacheMissError

log = logging.getLogger("graphpickle.cache")

_MAX_REFUSED_CALLS = 1024


class _Refusal(BaseException):
    """Carries a CacheMissError out of the backend. Dynamo would wrap or swallow an ordinary exception."""


@dataclasses.dataclass
class _Trace:
    """A frame that Dynamo is tracing, as its backend needs to know it."""

    frame: Frame
    label: str
    reasons: list[str]
    cacheable: bool = True
    expected: str | None = None
    graph: CompiledGraph | None = None


class FrameCache(BackendStandIn):
    """Dynamo asks `convert` about each frame, and calls this object as its backend. It does both under its own lock."""

    __slots__ = ("_job", "_refused", "_trace")

    def __init__(self, job: Job) -> None:
        super().__init__(job.backend)
        self._job = job
        self._trace: _Trace | None = None
        self._refused: set[tuple[object, str]] = set()
        """Calls beyond the limit of variants that have been looked up in vain."""

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        job, trace = self._job, self._trace
        if trace is None:  # Compiled autograd, for one, brings a graph without a frame.
            return self._count(job.label or "a graph", self._graph_alone(graph, inputs)).run
        with profiling(None):
            if trace.cacheable and self._needs_splitting(trace.frame, inputs):
                self._forgo(trace, "it is split at the buckets of DistributedDataParallel")
                return trace.frame.splitter(graph, inputs)  # type: ignore[misc]
            if not trace.cacheable:
                self._before_building(trace, [])
                return job.backend(graph, inputs)
            lookup = GraphLookup(
                job, trace.label, graph, inputs, lambda why: self._before_building(trace, why), trace.expected
            )
            trace.graph = lookup.obtain()
        return trace.graph.run

    def convert(self, frame: Frame) -> Outcome:
        try:
            outcome = keeping_switches(lambda: self._convert(frame))
        except _Refusal as refusal:
            raise refusal.args[0] from None
        if outcome.guarded_code is not None:
            outcome.guarded_code.guard_manager.owner = id(self)  # type: ignore[attr-defined]
        return outcome

    def _convert(self, frame: Frame) -> Outcome:
        job, started = self._job, time.perf_counter()
        limit = frame.is_at_limit(id(self), job.variant_limit)
        if limit and (frame.code, FrameKey.case_of(frame)) in self._refused:
            return frame.refuse_another_variant(limit)
        try:
            key = without_collector(lambda: FrameKey(job, frame))
        except Uncacheable as error:
            trace = _Trace(frame, FrameKey.label_of(job, frame), [])
            self._forgo(trace, str(error))
            return self._refuse(frame, trace.label, limit) or self._run_dynamo(trace)
        if not job.policy.verify and (outcome := without_collector(lambda: self._load(key, started))):
            return outcome
        if job.policy.verify:
            for match, stored in self._entries(key):
                return self._verify(key, match, stored)
        if outcome := self._refuse(frame, key.label, limit):
            return outcome
        with key.variants.building(FrameKey.case_of(frame)) if job.policy.may_build else contextlib.nullcontext():
            return (not job.policy.verify and self._load(key, time.perf_counter())) or self._build(key)

    def _refuse(self, frame: Frame, label: str, limit: int | None) -> Outcome | None:
        if not limit:
            return frame.refuse_by_stance()
        self._job.say_once(label, f"has reached torch's limit of {limit} variants, and other calls are not compiled")
        if len(self._refused) >= _MAX_REFUSED_CALLS:
            self._refused.clear()
        self._refused.add((frame.code, FrameKey.case_of(frame)))
        return frame.refuse_another_variant(limit)

    def _entries(self, key: FrameKey) -> Iterator[tuple[Match, StoredFrame]]:
        for match in key.variants.search():
            try:
                yield match, artifacts.unpack(match.found.body)
            except Exception as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %r", key.label, error)

    def _load(self, key: FrameKey, started: float) -> Outcome | None:
        for match, stored in self._entries(key):
            try:
                outcome = self._restore(key, match, stored)
            except Exception as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %r", key.label, error)
                continue
            if outcome is not None:
                key.frame.learn_sizes(stored.sizes_seen)
                saved = stored.seconds - (time.perf_counter() - started)
                if stored.is_counted:
                    self._job.policy.tally.hit(key.label, saved)
                else:
                    self._job.policy.tally.add(0, 0, saved)
                self._note_gradients(key)
                return outcome
        return None

    def _restore(self, key: FrameKey, match: Match, stored: StoredFrame) -> Outcome | None:
        """None if the entry of its graph is gone."""
        job, frame, paths, run = self._job, key.frame, key.prober.paths, None
        if not isinstance(stored.code, Bytecode):
            return hooking.skipping(stored.code)
        if stored.graph is not None:
            run = job.policy.loaded.get(stored.graph)
            for found in job.policy.store.copies(stored.graph, artifacts.KIND) if run is None else ():
                run = load_graph(job, stored.graph, artifacts.unpack(found.body))
                break
            if run is None:
                return None
            run = listing.bound_to(run, [paths.value(path) for path in stored.live_tensors])
        guards = build_guards(frame.code, paths, match.parts)
        return frame.run_instead(stored.code.bind(frame.code, paths, run), guards)

    def _verify(self, key: FrameKey, match: Match, stored: StoredFrame) -> Outcome:
        with key.frame.having_seen_only(stored.sizes_seen):
            return self._build(key, (match, stored))

    def _build(self, key: FrameKey, verifying: tuple[Match, StoredFrame] | None = None) -> Outcome:
        """Let Dynamo trace the frame, and store the result. `verifying` is an entry to compare it with."""
        job, frame, started = self._job, key.frame, time.perf_counter()
        trace = _Trace(frame, key.label, key.variants.reasons, expected=verifying[1].graph if verifying else None)
        key = FrameKey(job, frame)  # Tracing changes an optimizer, so nothing that was observed before it holds.
        recording = Recording(frame, Reads(key.prober))
        with recording.watcher.watching():
            outcome = self._run_dynamo(trace)
        graph = trace.graph
        if recording.attempt is None or not trace.cacheable:
            return outcome
        if graph is not None and graph.name is None:  # It has said why it is not stored.
            self._count(key.label, graph, trace.reasons)
            return outcome
        seconds = time.perf_counter() - started + (graph.seconds if graph and graph.was_loaded else 0.0)
        try:
            parts, stored = without_collector(lambda: recipe_of(key, recording, outcome, graph, seconds))
            body = artifacts.pack(stored)
            self._adopt_checks(key, parts, artifacts.unpack(body), outcome)
        except Exception as error:  # Failing to store a frame is no reason to lose it.
            self._keep_graph_only(trace, outcome, error)
            return outcome
        if verifying is None:
            self._count_new_frame(trace, stored)
        if verifying is None or not self._confirms(key, *verifying, stored, graph):
            key.variants.add(parts, body)
        self._note_gradients(key)
        return outcome

    def _keep_graph_only(self, trace: _Trace, outcome: Outcome, error: Exception) -> None:
        log.debug("%s is not stored", trace.label, exc_info=error)
        if trace.graph is not None or outcome.guarded_code is not None:
            self._job.say_once(
                trace.label, f"is cached graph by graph, so Dynamo runs in every process: {brief(error)}"
            )
        if trace.graph is not None:
            self._count(trace.label, trace.graph)

    def _count_new_frame(self, trace: _Trace, stored: StoredFrame) -> None:
        if trace.graph and trace.graph.difference:
            self._job.policy.mismatch(trace.label, trace.graph.difference)
        elif stored.is_counted:
            self._job.policy.miss(trace.label, trace.reasons)

    def _confirms(
        self, key: FrameKey, match: Match, stored: StoredFrame, fresh: StoredFrame, graph: CompiledGraph | None
    ) -> bool:
        """Whether a fresh trace agrees with an entry. If not, the entry is withdrawn."""
        policy = self._job.policy
        difference = (graph and graph.difference) or _difference(stored, fresh)
        if not difference and (graph is None or graph.was_loaded):
            if fresh.is_counted:
                policy.tally.hit(key.label)
            return True
        key.variants.withdraw(match.name)
        if difference:
            policy.mismatch(key.label, difference)
        else:
            policy.miss(key.label, ["the entry of its graph was evicted, has expired or cannot be used"])
        return False

    def _adopt_checks(self, key: FrameKey, parts: Parts, stored: StoredFrame, outcome: Outcome) -> None:
        """A miss then runs under the same checks as a hit, and an entry is written only if they can be built."""
        if outcome.guarded_code is None or not isinstance(stored.code, Bytecode):
            return
        guards = build_guards(key.frame.code, key.prober.paths, parts)
        if not guards.check(key.frame.locals):
            failed = guards.check_verbose(key.frame.locals).verbose_code_parts
            raise Uncacheable(f"a guard cannot be checked outside Dynamo: {failed[0]}")
        stored.code.bind(key.frame.code, key.prober.paths, None)
        outcome.guarded_code.guard_manager = guards  # type: ignore[assignment]

    def _run_dynamo(self, trace: _Trace) -> Outcome:
        outer, self._trace = self._trace, trace
        try:
            return trace.frame.trace()
        finally:
            self._trace = outer

    def _needs_splitting(self, frame: Frame, inputs: list[Any]) -> bool:
        if frame.splitter is None or not self._job.splits_for_ddp:
            return False
        weights = [value for value in inputs if isinstance(value, torch.nn.Parameter) and value.requires_grad]
        return sum(weight.nbytes for weight in weights) > hooking.bucket_bytes()

    def _forgo(self, trace: _Trace, reason: str) -> None:
        trace.cacheable, trace.reasons = False, [f"it cannot be cached: {reason}"]
        if self._job.policy.store.holds_code():  # Otherwise the store has said why.
            self._job.say_once(trace.label, f"is not cached: {reason}")

    def _before_building(self, trace: _Trace, reasons: list[str]) -> None:
        policy = self._job.policy
        if not policy.may_build:
            uncacheable = [reason for reason in reasons if reason.startswith("it cannot be cached")]
            try:
                policy.miss(trace.label, uncacheable or trace.reasons)
            except CacheMissError as error:
                raise _Refusal(error) from None

    def _graph_alone(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> CompiledGraph:
        job, label = self._job, self._job.label or "a graph"
        if not job.policy.store.holds_code() or state.unusual_mode():
            job.policy.require_building(label, ["it cannot be cached"])
            return CompiledGraph(job.backend(graph, inputs), [])
        return GraphLookup(
            job, label, graph, inputs, lambda reasons: job.policy.require_building(label, reasons)
        ).obtain()

    def _count(self, label: str, graph: CompiledGraph, reasons: list[str] | None = None) -> CompiledGraph:
        """For a graph without a stored frame around it."""
        policy = self._job.policy
        if graph.was_loaded:
            policy.tally.hit(label, graph.seconds)
        elif graph.difference:
            policy.mismatch(label, graph.difference)
        elif graph.reasons is not None:
            policy.tally.miss(label, reasons or graph.reasons)
        return graph

    def _note_gradients(self, key: FrameKey) -> None:
        if torch.is_grad_enabled() and key.has_inputs_with_gradients():
            self._job.say_once(
                key.label, "needs gradients, so its backward is compiled and cached with it", logging.INFO
            )


def _difference(stored: StoredFrame, fresh: StoredFrame) -> str | None:
    codes = [frame.code.digest() if isinstance(frame.code, Bytecode) else frame.code for frame in (stored, fresh)]
    if stored.live_tensors != fresh.live_tensors:
        return f"the entry binds {stored.live_tensors} where the trace binds {fresh.live_tensors}"
    return None if codes[0] == codes[1] else "the code around the graph has other constants, inputs or side effects"
