"""Answers Dynamo's question about each frame, and decides what happens when the answer is a miss."""

import contextlib
import functools
import inspect
import logging
import time
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch

from graphpickle._compiler import Bypass
from graphpickle._compiler.dynamo import frames
from graphpickle._compiler.dynamo.frames import Frame, Outcome
from graphpickle._compiler.guards import kinds, tree
from graphpickle._compiler.guards.translate import frame_sources
from graphpickle._compiler.inductor.backends import Backend, BackendStandIn
from graphpickle._compiler.inductor.forms import Compiled
from graphpickle._compiler.introspect.values import is_immutable
from graphpickle._torch.modes import keeping_switches
from graphpickle.cache.compile.artifacts import Job
from graphpickle.cache.compile.frames import FrameTask, models_in
from graphpickle.cache.keys.observer import Observer
from graphpickle.cache.lookup import Bypassed, Hit, Miss, Result, obtain, report, step_aside, warn_of
from graphpickle.cache.policy import Policy, summary_of
from graphpickle.errors import CacheError

CompileGraph = Callable[[torch.fx.GraphModule, list[Any]], Compiled]

SECONDS_TO_REMEMBER_A_MISS = 10.0
_MOST_REMEMBERED_MISSES = 1024
_LOOK_UPS_PAST_THE_LIMIT = 8


class CachingConverter:
    """Dynamo calls `convert` for each frame, and `backend` for each graph. It does both under its own lock."""

    def __init__(self, policy: Policy, backend: Backend, label: str | None, limit: int | None) -> None:
        self.job = Job(policy, backend, label, limit)
        self.backend = _CachingBackend(self.job)
        self._missed: dict[tuple[CodeType, str], _RememberedMiss] = {}
        self._misses_past_limit: dict[CodeType, int] = {}
        self._disagreements: list[str] = []

    def attach_to(self, context: Any) -> None:
        """`context` is what `torch._dynamo.optimize` returned for `self.backend`."""
        frames.intercept(context, self.convert)
        if self.job.backend.is_inductor and hasattr(context, "compiler_config"):
            context.compiler_config = self.job.backend.inductor_config()

    def convert(self, frame: Frame) -> Outcome:
        if self._disagreements and self.job.policy.checks_guards:
            raise CacheError(
                f"the cache's guards accept a call that Dynamo's reject: {self._disagreements.pop()}",
                remedy="Report this as a bug.",
            )
        try:
            limit = frame.is_at_limit(id(self), self.job.limit)
            has_given_up = limit and self._misses_past_limit.get(frame.code, 0) >= _LOOK_UPS_PAST_THE_LIMIT
            case = "" if has_given_up else _case_of(frame)
            missed = self._missed.get((frame.code, case))
            task = (
                None
                if has_given_up or (missed and missed.holds(frame, self.job.policy))
                else FrameTask(self.job, frame, case, self._instead)
            )
        except Exception as error:
            step_aside(self.job.policy, self.job.label or "torch.compile", error)
            with self.backend.using(
                functools.partial(self.job.backend.compile_plainly, bucket_bytes=frame.bucket_bytes())
            ):
                return frame.trace()
        if task is None:
            return frame.past_the_limit(limit) if limit else self._without_building(missed.label, missed.found)  # type: ignore[union-attr]
        task.disagreements = self._disagreements
        with self.backend.using(task.compile_graph), contextlib.closing(task):
            result = keeping_switches(lambda: obtain(self.job.policy, task))
            self._report(task, result)
        frames.set_owner(result.value, id(self))
        return result.value

    def _instead(self, task: FrameTask, found: Miss | Bypassed) -> Outcome | None:
        """What to do with a frame that has no entry, unless Dynamo is to trace it."""
        policy, frame = self.job.policy, task.frame
        if isinstance(found, Miss) and (limit := frame.is_at_limit(id(self), self.job.limit)):
            policy.say_once(
                f"{task.label} has reached torch's limit of {limit} variants, and other calls are not compiled"
            )
            self._misses_past_limit[frame.code] = self._misses_past_limit.get(frame.code, 0) + 1
            self._remember(task, found)
            return frame.past_the_limit(limit)
        outcome = frame.outcome_of_stance()
        if outcome is not None or policy.on_miss == "build":
            return outcome
        outcome = frame.outcome_without_tracing()
        if outcome is not None:
            return outcome
        if isinstance(found, Miss):
            self._remember(task, found)
        policy.miss(task.label, found.reasons)
        return self._without_building(task.label, found)

    def _without_building(self, label: str, found: Miss | Bypassed) -> Outcome:
        policy = self.job.policy
        policy.raise_if_strict(label, found.reasons, found.cause if isinstance(found, Bypassed) else None)
        if policy.on_miss == "eager":
            policy.say_once(
                f"{label} runs uncompiled: {summary_of(found.reasons)}",
                topic=f"{label} {_without_values(found.reasons)}",
            )
        return frames.run_uncompiled()

    def _remember(self, task: FrameTask, miss: Miss) -> None:
        if len(self._missed) >= _MOST_REMEMBERED_MISSES:
            self._missed.clear()
        with contextlib.suppress(Exception):  # It only saves time.
            self._missed[task.frame.code, task.case] = _RememberedMiss(task, miss, self.job.policy)

    def _report(self, task: FrameTask, result: Result[Outcome]) -> None:
        """Counts are those of graphs: a frame's own if it is stored, and otherwise its graph's."""
        policy, graph = self.job.policy, task.graph
        if not result.is_built and not isinstance(result.found, Hit):
            return  # `_instead` has said why.
        if graph and isinstance(graph.found, Miss) and graph.found.is_stale:
            result.found = graph.found
        if isinstance(result.found, Bypassed):
            if policy.store.holds_code():  # Otherwise the store has said why.
                warn_of(policy, task.label, result.found)
        elif result.key is not None and task.stored is not None:
            if task.stored.is_counted or (isinstance(result.found, Miss) and result.found.is_stale):
                report(policy, task.label, result)
            else:
                policy.count(seconds_saved=result.seconds_saved)
            if torch.is_grad_enabled() and _needs_gradients(task):
                policy.say_once(
                    f"{task.label} needs gradients, so its backward is compiled and cached with it", level=logging.INFO
                )
        elif graph is not None:
            if isinstance(result.found, Miss) and (result.found.is_stale or graph.is_plain_miss()):
                graph.found = result.found  # The frame's reasons speak of the program, and the graph's do not.
            report(policy, task.label, graph)
            if result.not_stored:
                warn_of(
                    policy, task.label, result.not_stored, "is cached graph by graph, so Dynamo runs in every process"
                )
        elif result.not_stored:
            warn_of(policy, task.label, result.not_stored)


class _CachingBackend(BackendStandIn):
    __slots__ = ("_compile_graph", "_job")

    def __init__(self, job: Job) -> None:
        super().__init__(job.backend)
        self._job = job
        self._compile_graph: CompileGraph | None = None

    @contextlib.contextmanager
    def using(self, compile_graph: CompileGraph) -> Iterator[None]:
        """For as long as Dynamo works on one frame."""
        outer, self._compile_graph = self._compile_graph, compile_graph
        try:
            yield
        finally:
            self._compile_graph = outer

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Compiled:
        if self._compile_graph is not None:
            return self._compile_graph(graph, inputs)
        problem = Bypass("its graph comes without a frame, as from aot_compile or compiled autograd")
        step_aside(self._job.policy, self._job.label or "torch.compile", problem)
        return self.without_the_cache(graph, inputs)


class _RememberedMiss:
    """Spares a call that has missed before the cost of a look-up, for as long as what made it miss is unchanged.

    It soon expires, since another machine may have built the entry, or a setting may have changed.
    """

    def __init__(self, task: FrameTask, miss: Miss, policy: Policy) -> None:
        self.label, self.found = task.label, Miss(miss.reasons)
        self._guards = [guard for guard in miss.differing if isinstance(guard, kinds.Guard)]
        self._models = _module_ids(task.frame)
        self._index = task.entries_found.index_name
        self._modes_hold: Callable[[], bool] = tree.modes_snapshot()
        self._state = self._observe(task.frame, policy)
        self._expires = time.monotonic() + SECONDS_TO_REMEMBER_A_MISS

    def holds(self, frame: Frame, policy: Policy) -> bool:
        is_alike = time.monotonic() < self._expires and self._modes_hold() and _module_ids(frame) == self._models
        return is_alike and self._observe(frame, policy) == self._state

    def _observe(self, frame: Frame, policy: Policy) -> list[object]:
        sources = frame_sources(frame.locals, frame.globals)
        observer, state = Observer(sources), list[object]()
        with contextlib.suppress(OSError):  # There may be no index yet.
            state.append(policy.store.folder.version(self._index))
        for guard in self._guards:
            try:  # Describing a class or a function takes long, and within one process its identity will do.
                is_by_identity = isinstance(guard, kinds.TypeOf | kinds.Identity)
                state.append(_identity(guard, observer) if is_by_identity else observer(guard))  # type: ignore[arg-type]
            except Exception:
                state.append(None)
        return state


def _module_ids(frame: Frame) -> list[int]:
    """Another model of the same class may have an index of its own."""
    return [id(model.__self__ if inspect.ismethod(model) else model) for model in models_in(frame).values()]


def _identity(guard: kinds.OnSource, observer: Observer) -> int:
    value = guard.value(observer)
    return id(type(value) if isinstance(guard, kinds.TypeOf) else value)


def _case_of(frame: Frame) -> str:
    """Roughly which variant a call needs."""

    def outline(value: Any, depth: int) -> object:
        if type(value) is torch.Tensor and not value.is_nested:
            return tuple(value.shape), value.dtype, value.device.type
        if type(value) in (tuple, list, dict) and depth:
            return [outline(item, depth - 1) for item in (value.values() if type(value) is dict else value)]
        return value if is_immutable(value) else type(value).__name__

    return repr((torch.is_grad_enabled(), outline(frame.locals, 3)))


def _needs_gradients(task: FrameTask) -> bool:
    return any(
        task.sources.value(guard.source).requires_grad for guard in task.guards if isinstance(guard, kinds.TensorMatch)
    )


def _without_values(reasons: list[str]) -> list[str]:
    """Requests that differ in the same way are logged once, whatever their values."""
    return [reason.partition(": was ")[0] for reason in reasons]
