"""Caching what Dynamo makes of one frame. A hit runs neither Dynamo nor a compiler."""

import contextlib
import importlib
import inspect
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from graphpickle._compiler import Bypass, support
from graphpickle._compiler import trace_log as events
from graphpickle._compiler.dynamo import frames, sources
from graphpickle._compiler.dynamo.aliases import Aliases
from graphpickle._compiler.dynamo.bytecode import Bytecode, portable_bytecode
from graphpickle._compiler.dynamo.frames import Frame, Outcome
from graphpickle._compiler.dynamo.preparations import InitializeModules
from graphpickle._compiler.dynamo.recorder import Attempt, Recorder, keywords_variable
from graphpickle._compiler.guards import kinds, tree
from graphpickle._compiler.guards.translate import USES_IDS, Translator, frame_sources
from graphpickle._compiler.inductor import graph_text
from graphpickle._compiler.inductor.forms import Compiled
from graphpickle._compiler.introspect.origins import digest, portable_name
from graphpickle._compiler.words import Words
from graphpickle._torch.modes import keeping_switches
from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.artifacts import Job, StoredFrame, StoredGraph
from graphpickle.cache.compile.loading import load_graph
from graphpickle.cache.keys import dependencies as on
from graphpickle.cache.keys import derive, manifests
from graphpickle.cache.keys.describe import Describer
from graphpickle.cache.keys.entries import Entries, Match, read_entry
from graphpickle.cache.keys.environment import KEY_SCHEME, identify, installation, submodules
from graphpickle.cache.keys.manifests import Observations
from graphpickle.cache.keys.observer import Observer
from graphpickle.cache.keys.profiling import require_hook
from graphpickle.cache.keys.watcher import Watcher
from graphpickle.cache.lookup import Bypassed, Hit, Miss, NewEntry, Result, Task, first_difference, obtain

if TYPE_CHECKING:
    from graphpickle.cache.compile.graphs import GraphTask

_SHAPES_IN_LABEL = 4


class FrameTask(Task[Outcome]):
    def __init__(
        self, job: Job, frame: Frame, case: str, instead: Callable[["FrameTask", Miss | Bypassed], Outcome | None]
    ) -> None:
        self.frame, self.case, self.label = frame, case, _label_of(job, frame)
        self.sources = frame_sources(frame.locals, frame.globals)
        self.stored: StoredFrame | None = None
        self.graph: Result[Compiled] | None = None
        """What became of the frame's graph, if Dynamo made one."""
        self.disagreements: list[str] = []
        """Where Dynamo's own guards have rejected a call that the cache's accepted."""
        self.guards: list[kinds.Guard] = []
        self._job, self._instead = job, instead
        self._graph_task: GraphTask | None = None
        self._recorder: Recorder | None = None
        self._lines: list[str] = []
        """Those of the entry that is being verified."""
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(self.sources.release)

    def close(self) -> None:
        """Let go of the frame's values at once, as Dynamo does, and not at the next garbage collection."""
        self._cleanup.close()
        vars(self).clear()

    def entries(self) -> Entries:
        job, frame, code = self._job, self.frame, frames.original_code(self.frame.code)
        if not job.policy.store.holds_code():
            raise Bypass("the store may hold no code")
        models = models_in(frame)
        # A class made for one module, as parametrizations do, refers back to that module and so to its weights.
        names = {
            id(module): f"{name}.{path}"
            for name, model in models.items()
            if isinstance(model, torch.nn.Module)
            for path, module in submodules(model)
        }
        self._observer = observer = Observer(self.sources, names, in_classes_only=True)
        self._cleanup.callback(observer.forget)
        job.give_environment(observer, frame.bucket_bytes())
        with observer.giving("the frame") as given:
            given["argument fullgraph"] = str(frame.fullgraph)
            if not frames.is_entry_point(code):
                given[f"function {_name_of(frame)}"] = observer.describe(code)
        family = digest(
            repr(
                (
                    KEY_SCHEME,
                    _name_of(frame),
                    frames.resume_point(frame.code),
                    [identify(model) for model in models.values()],
                )
            )
        )
        observer.forget()  # A trace starts with a new observer, and a look-up has to see the same.
        self.entries_found = Entries(job.policy.store, artifacts.KIND, _title_of(self.label, frame), family, observer)
        return self.entries_found

    def load(self, match: Match) -> Hit[Outcome] | None:
        job, frame, run = self._job, self.frame, None
        stored: StoredFrame = artifacts.unpack(match.found.body)
        graph: StoredGraph | None = None
        if stored.graph is not None:
            run = job.policy.loaded.get(stored.graph)
            if run is None or job.policy.verify:
                found = next(read_entry(job.policy.store, artifacts.KIND, stored.graph), None)
                if found is None:
                    return None
                graph = artifacts.unpack(found.body)
                run = load_graph(job, self.label, stored.graph, graph)
            run = graph_text.bound_to(run, [self.sources.value(source) for source in stored.live_tensors])
        self.guards = [guard for guard in match.dependencies if isinstance(guard, kinds.Guard)]
        if isinstance(stored.code, Bytecode):
            outcome = frame.run_instead(stored.code.bind(frame.code, self.sources, run), self._guard_tree())
        else:
            outcome = frames.skipping(stored.code)
        frame.learn_sizes(stored.size_history)
        self.stored = stored
        self._lines = self._lines_for(stored, graph) if job.policy.verify else []
        return Hit(outcome, match.key, stored.seconds)

    def instead(self, found: Miss | Bypassed) -> Outcome | None:
        return self._instead(self, found)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        require_hook()
        # A hit does without the compilers. If importing them fails here, that is a bypass.
        importlib.import_module("graphpickle.cache.compile.graphs")
        support.require_names()
        self._observer = self._observer.renewed()
        self._watcher = watcher = Watcher(self._observer)
        recorder = Recorder(self.frame, watcher)
        for release in (self._observer.forget, watcher.log.clear, recorder.release):
            self._cleanup.callback(release)
        history = self.frame.with_size_history(self.stored.size_history) if self.stored else contextlib.nullcontext()
        started = time.perf_counter()
        with history, frames.tracing_for_storage():
            with watcher.watching(recorder.listeners()):
                self._recorder = recorder
                yield
            self._history = self.frame.size_history(recorder.attempt.wrapped if recorder.attempt else ())
        self._seconds = time.perf_counter() - started - watcher.overhead()
        self._job.policy.heard |= watcher.heard
        recorder.finish()

    def build(self) -> Outcome:
        return self.frame.trace()

    def plain(self) -> Outcome:
        with frames.with_recompile_limit(self._job.limit):
            return self.frame.trace()

    def compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Compiled:
        """Dynamo calls this in the middle of `build` or `plain`."""
        job, bucket_bytes = self._job, self.frame.bucket_bytes()
        if self._recorder is None or self._recorder.attempt is None:
            return job.backend.compile_plainly(graph, inputs, bucket_bytes)
        with self._watcher.paused():
            from graphpickle.cache.compile.graphs import GraphTask, NotStorable

            started = time.perf_counter()
            self._graph_task = task = GraphTask(job, self.label, graph, inputs, bucket_bytes, self._secrets)
            self._cleanup.callback(vars(task).clear)
            try:
                self.graph = obtain(job.policy, task)
            except NotStorable as error:
                problem = Bypassed(
                    f"the backend fails when asked for a result that can be saved ({error})", NotStorable()
                )
                self.graph = None
            if self.graph is None:
                self.graph = Result(task.plain(), problem, is_built=True)
            self._graph_seconds = time.perf_counter() - started
        return graph_text.bound_to(self.graph.value, [live.tensor for live in task.live])

    def entry_for(self, value: Outcome, entries: Entries) -> NewEntry | None:
        assert self._recorder is not None
        attempt, code, self.stored = self._recorder.attempt, frames.code_of(value), None
        if attempt is None or (self.graph and self.graph.key is None):  # The graph has its own reason.
            return None
        if code is None and (self.graph is not None or frames.hides_errors()):
            raise Bypass("Dynamo gave up on it after an error")
        self.sources.forget()  # Tracing changes an optimizer or a lazy module.
        stored = self._describe_trace(attempt, value)
        trace = derive.Trace(self._watcher.log)
        if trace.uses_device_index() or attempt.order.uses_device_index or "index=" in _constants(stored.code):
            self._watcher.log.append(events.Needs(on.CurrentDevices()))
        # Leaving a frame to Python is never wrong, so that is stored under as much of a key as can be had.
        derived = derive.derive(trace, self._observer, by_name=True, may_be_partial=code is None)
        self._cleanup.callback(derived.observer.forget)
        for dependency, text in derived.observations.items():
            if isinstance(dependency, kinds.Condition) and text != "True":
                raise Bypass(f"the guard {manifests.explain(dependency, trace.words)} cannot be checked outside Dynamo")
        body = artifacts.pack(stored)
        self.guards = [guard for guard in derived.observations if isinstance(guard, kinds.Guard)]
        self._adopt_guards(artifacts.unpack(body), value)
        self.stored = stored
        manifest, key = entries.key_and_manifest(self._stages(derived.observations, trace.words), derived.observer)
        return NewEntry(key, manifest, body)

    def difference(self, hit: Hit[Outcome], fresh: Outcome) -> str | None:
        graph = self._graph_task.stored if self._graph_task else None
        return first_difference(self._lines, self._lines_for(self.stored, graph) if self.stored else [])

    def _describe_trace(self, attempt: Attempt, outcome: Outcome) -> StoredFrame:
        """Log the guards of a trace, and return what is to be stored of it."""
        assert self._recorder is not None
        frame, log, task, code = self.frame, self._watcher.log, self._graph_task, frames.code_of(outcome)
        trace, aliases = derive.Trace(log), Aliases(attempt, self.sources, self._recorder.globals_before)
        translator = Translator(
            attempt, self.sources, aliases, {*trace.ran, *(task.codes if task else ())}, keywords_variable(frame.code)
        )
        guards, live_tensors = translator.guards(), []
        stored: Bytecode | frames.Skip
        if code is None:  # Whether Dynamo leaves a frame to Python does not depend on sizes.
            stored = frames.skip_of(outcome)
            guards = [guard for guard in guards if not isinstance(guard, kinds.TensorMatch | kinds.TensorMarks)]
        else:
            for live in task.live if task else ():
                source, pinning = translator.live_tensor(live.source, live.tensor)
                live_tensors.append(source)
                guards = pinning + guards
            guards += translator.shape_guards(bool(task and task.stored and task.stored.mutates_inputs))
            stored = portable_bytecode(code, frame.code, attempt, aliases, has_graph=task is not None)
        unguarded = list(translator.unguarded(trace.names))
        if code is not None and attempt.order.ids:  # They may have served as keys, but must not outlive the trace.
            log.append(events.TookId())
            kept = repr((guards, unguarded, _constants(stored)))
            unguarded += [events.Refused(USES_IDS) for number in attempt.order.ids if str(number) in kept]
        self._preparations = [step.renamed(aliases.replaced_in) for step in self._recorder.preparations]
        self._lazy_modules = tuple(lazy.renamed(aliases.replaced_in) for lazy in self._recorder.lazy_modules)
        for event in (*map(events.Needs, (*aliases.guards, *guards)), *unguarded, *([task.included] if task else ())):
            log.append(event)
        seconds = self._seconds + (task.stored.seconds - self._graph_seconds if task and task.stored else 0.0)
        is_whole_call = frames.is_entry_point(frame.code) and attempt.reached_the_end
        return StoredFrame(
            stored, self.graph.key if self.graph else None, live_tensors, is_whole_call, self._history, seconds
        )

    def _stages(self, observations: Observations, words: Words) -> list[Observations]:
        """Preparations come first. What involves a lazy module waits until all the rest has been found to fit."""
        lazy = self._lazy_modules
        late = {
            found: text for found, text in observations.items() if any(module.source in repr(found) for module in lazy)
        }
        early: Observations = {**dict.fromkeys(self._preparations, "done"), **dict.fromkeys(lazy, "True")}
        stages = manifests.in_stages(
            early | {found: text for found, text in observations.items() if found not in late}, words
        )
        return stages + ([{InitializeModules(lazy): "done"}, *manifests.in_stages(late, words)] if lazy else [])

    def _secrets(self) -> set[str]:
        assert self._recorder and self._recorder.attempt
        attempt = self._recorder.attempt
        words = derive.Trace(self._watcher.log).words
        return {
            text for source in attempt.wrapped for text in sources.program_text(source) if not words.is_in_source(text)
        }

    def _guard_tree(self) -> Any:
        return tree.GuardTree(self.frame.code, self.sources, _describe_afresh).build(self.guards)

    def _adopt_guards(self, stored: StoredFrame, outcome: Outcome) -> None:
        """A miss then runs under the same guards as a hit, and an entry is written only if they can be built."""
        if not isinstance(stored.code, Bytecode):
            return
        guards, policy = self._guard_tree(), self._job.policy
        if failed := tree.failure(guards, self.frame.locals):
            raise Bypass(f"a guard cannot be checked outside Dynamo: {failed}")
        stored.code.bind(self.frame.code, self.sources, None)
        if policy.verify or policy.checks_guards:
            tree.also_require(guards, frames.guards_of(outcome), self.disagreements.append)
        frames.set_guards(outcome, guards)

    def _lines_for(self, stored: StoredFrame, graph: StoredGraph | None) -> list[str]:
        code = stored.code.digest() if isinstance(stored.code, Bytecode) else stored.code
        conditions = sorted(guard.source for guard in self.guards if isinstance(guard, kinds.Condition))
        return [
            *(graph.lines if graph else ()),
            f"code around the graph #{code}",
            f"live tensors #{digest(repr(stored.live_tensors))}",
            f"conditions #{digest(repr(conditions))}",
        ]


def _describe_afresh(value: object) -> str:
    return keeping_switches(lambda: Describer()(value))


def _constants(code: Bytecode | frames.Skip) -> str:
    return repr((code.code.co_consts, code.aliases)) if isinstance(code, Bytecode) else ""


def models_in(frame: Frame) -> dict[str, object]:
    """The frame's modules, optimizers and wrapped functions. A decorator has the module as the first of its `*args`."""
    candidates = dict(sorted(frame.locals.items()))
    if type(args := frame.locals.get(inspect.getargs(frame.code).varargs or "")) is tuple and args:
        candidates["args[0]"] = args[0]
    return {
        name: value
        for name, value in candidates.items()
        if issubclass(type(value), torch.nn.Module | torch.optim.Optimizer)
        or (name in ("model", "fn") and callable(value))
    }


def _name_of(frame: Frame) -> str:
    code = frames.original_code(frame.code)
    name = "call" if frames.is_entry_point(code) else getattr(code, "co_qualname", code.co_name)
    return f"{portable_name(frame.globals.get('__name__'))}.{name}"


def _label_of(job: Job, frame: Frame) -> str:
    code = frames.original_code(frame.code)
    if frames.is_entry_point(code) and job.label:
        return job.label
    models = models_in(frame)
    # A decorator's wrapper is named for the module that it is called on, and torch's own for the function in it.
    wrapped = models.get("fn") if code.co_name == "inner" else None
    model = models.get("args[0]") if wrapped is None or inspect.isfunction(wrapped) else None
    named = wrapped if model is None else model
    return _name_of(frame) if named is None else identify(named)[0]


def _title_of(label: str, frame: Frame) -> str:
    """For listings: the model, the shapes of its inputs, and the machine."""
    values = [
        item
        for value in frame.locals.values()
        for item in (value.values() if type(value) is dict else value if type(value) in (tuple, list) else [value])
    ]
    shapes = [
        str(list(value.shape))
        for value in values
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    ]
    machine = installation()
    where = f"{machine['hardware']} {machine['accelerators']}".removesuffix(" none")
    return f"{label}({', '.join(shapes[:_SHAPES_IN_LABEL])}) on {where}, torch {torch.__version__}"
