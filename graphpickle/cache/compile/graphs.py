"""Caching one graph that Dynamo has traced. A hit skips AOTAutograd, Inductor and the kernel compiler."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch

from graphpickle._compiler import Bypass
from graphpickle._compiler import trace_log as events
from graphpickle._compiler.dependency import Dependency
from graphpickle._compiler.guards.kinds import Guard
from graphpickle._compiler.inductor import bundles, graph_text
from graphpickle._compiler.inductor.forms import Compiled, CustomResult
from graphpickle._compiler.inductor.runtime import cpp_kernels_in
from graphpickle._compiler.inductor.symbols import Symbols
from graphpickle._compiler.introspect import operators, registries, state, values
from graphpickle._compiler.introspect.origins import digest
from graphpickle._compiler.words import Words
from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.artifacts import Job, StoredGraph
from graphpickle.cache.compile.loading import LABEL_PREFIX, as_function, load_graph, store_tuning
from graphpickle.cache.keys import dependencies as on
from graphpickle.cache.keys import derive, manifests
from graphpickle.cache.keys.entries import Entries, Match
from graphpickle.cache.keys.environment import KEY_SCHEME
from graphpickle.cache.keys.observer import Given, Observer
from graphpickle.cache.keys.watcher import Watcher
from graphpickle.cache.lookup import Hit, NewEntry, Task, first_difference
from graphpickle.cache.reasons import reason_for

_GRAPH = Given("the graph")


class GraphTask(Task[Compiled]):
    """Its value takes `live` after the graph's own inputs."""

    def __init__(
        self,
        job: Job,
        label: str,
        graph: torch.fx.GraphModule,
        inputs: list[Any],
        bucket_bytes: int | None,
        secrets: Callable[[], Iterable[str]],
    ) -> None:
        """`secrets` gives the text from outside the source code that the names of the graph's nodes may hold."""
        self.label = label
        self.live: list[graph_text.LiveTensor] = []
        self.stored: StoredGraph | None = None
        self.included = events.Included((), Words(), False)
        """What the frame around the graph depends on through it."""
        self.codes: set[CodeType] = set()
        """The user's code that the graph holds, or that the backend ran."""
        self._job, self._graph, self._inputs, self._bucket_bytes = job, graph, inputs, bucket_bytes
        self._secrets = secrets

    def entries(self) -> Entries:
        job = self._job
        job.backend.require_storable(self._graph)
        self._graph, self.live = graph_text.with_live_tensors_as_inputs(self._graph)
        self._inputs = [*self._inputs, *(live.tensor for live in self.live)]
        self._symbols = Symbols(self._graph, self._inputs)
        self._observer = observer = Observer(self._symbols.sources())
        job.give_environment(observer, self._bucket_bytes)
        self._has_users_passes = job.backend.name is None or any(reach.codes for reach in observer.reaches.values())
        with values.outside_modes(), observer.giving(_GRAPH.name):
            self._lines = graph_text.graph_lines(self._graph, observer.describe, with_stacks=self._has_users_passes)
            self._lines += graph_text.input_lines(self._inputs, observer.describe) + self._symbols.assumptions()
            self._follows_device = job.backend.can_follow_device(self._graph)
        self.codes = set(observer.reach_of(_GRAPH).codes)
        # The entry is encrypted under its key, which the secrets therefore have to be part of.
        family = digest(repr((KEY_SCHEME, self._lines, sorted(self._secrets()))))
        return Entries(job.policy.store, artifacts.KIND, LABEL_PREFIX + self.label, family, observer)

    def load(self, match: Match) -> Hit[Compiled]:
        self.stored = stored = artifacts.unpack(match.found.body)
        run = load_graph(self._job, self.label, match.key, stored)
        if not self._job.policy.verify:
            self._symbols.add_to_trace([guard for guard in match.dependencies if isinstance(guard, Guard)])
        self._include(match.dependencies, match.observer.words, stored)
        return Hit(run, match.key, stored.seconds)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._watcher = watcher = Watcher(self._observer)
        for event in derive.graph_events(self._graph):
            watcher.log.append(event)
        is_custom = any(operators.is_custom(event.name) for event in watcher.log.of(events.CalledOperator))
        # Watching slows a compiler down, so it is left out where only torch's own code can run, and on one rank.
        is_watched = is_custom or self.codes or self._has_users_passes or state.is_distributed()
        started = time.perf_counter()
        with (
            self._job.backend.for_storage(self._follows_device),
            watcher.watching() if is_watched else contextlib.nullcontext(),
        ):
            yield
        self._seconds = time.perf_counter() - started - watcher.overhead()

    def build(self) -> Compiled:
        """Raises NotStorable if the backend fails in a way that it may not under plain torch.compile."""
        try:
            self._compiled = self._job.backend.compile_storably(self._graph, self._inputs, self._bucket_bytes)
        except Exception as error:
            if self._job.backend.may_retry(error):
                raise NotStorable(reason_for(error)) from None
            raise
        return as_function(self._compiled, self._follows_device)

    def entry_for(self, value: Compiled, entries: Entries) -> NewEntry:
        job, self._verified = self._job, self.stored
        with values.outside_modes():
            captured = bundles.Captured(self._compiled)
            constants = [f"constant #{values.tensor_content(tensor).hex()}" for tensor in captured.constants]
            follows_device = self._follows_device and all(tensor.is_cpu for tensor in captured.constants)
            for dependency in (*self._symbols.guards(), *self._machine_for(captured, follows_device)):
                self._watcher.log.append(events.Needs(dependency))
            trace = derive.Trace(self._watcher.log)
            derived = derive.derive(trace, self._observer)
            _refuse_copies(captured.constants, derived.observer)
        with values.outside_dispatch_modes():  # Subgraphs are unpickled by tracing, which needs `__torch_function__`.
            form = artifacts.pickled(captured.form)
            artifacts.unpickled(form)  # An entry must load.
        lines = [*self._lines, *captured.lowered_lines, *constants, *self._symbols.assumptions()]
        self.stored = stored = StoredGraph(
            form, captured.libraries, captured.mutates_inputs, follows_device, trace.ran_code, lines, self._seconds
        )
        self._include(derived.observations, trace.words, stored)
        self.codes |= derived.ran
        manifest, key = entries.key_and_manifest(
            manifests.in_stages(derived.observations, trace.words), derived.observer
        )
        body = artifacts.pack(stored)
        is_listed = not self._symbols.has_other_guards()
        if not is_listed:  # Only a frame's key covers those guards, so only a frame may lead to this very body.
            key = key.extended(body)
        job.policy.loaded[key] = value
        store_tuning(job, self.label, key, stored, self._compiled)
        return NewEntry(key, manifest if is_listed else None, body)

    def difference(self, hit: Hit[Compiled], fresh: Compiled) -> str | None:
        assert self._verified and self.stored
        return first_difference(self._verified.lines, self.stored.lines)

    def plain(self) -> Compiled:
        return self._job.backend.compile_plainly(self._graph, self._inputs, self._bucket_bytes)

    def _include(self, dependencies: Iterable[Dependency], words: Words, stored: StoredGraph) -> None:
        """The guards on symbols reach the frame through Dynamo's trace."""
        self.included = events.Included(
            tuple(found for found in dependencies if not isinstance(found, Guard)), words, stored.ran_code
        )

    def _machine_for(self, captured: bundles.Captured, follows_device: bool) -> Iterator[Dependency]:
        backend, tensors = self._job.backend, graph_text.example_tensors(self._graph)
        is_opaque = isinstance(captured.form, CustomResult)
        has_cpp = bool(cpp_kernels_in(captured.libraries))
        if is_opaque or has_cpp or (captured.kernel_sources and any(tensor.is_cpu for tensor in tensors)):
            yield on.Processor.here()
        if is_opaque or (
            has_cpp and not backend.setting("cpp.dynamic_threads") and bundles.depends_on_threads(captured, self._graph)
        ):
            yield on.Threads()
        if captured.kernel_sources:
            yield on.InductorTables(registries.pristine_digests())
        if not follows_device and not all(tensor.is_cpu or tensor.is_meta for tensor in tensors):
            yield on.CurrentDevices()


class NotStorable(Exception):
    """The backend failed under the settings that make its result storable."""


def _refuse_copies(constants: list[torch.Tensor], observer: Observer) -> None:
    """Code that the backend ran may have put a live tensor into the result."""
    live = {
        id(item.untyped_storage())
        for reach in observer.reaches.values()
        for item in reach.left_out
        if isinstance(item, torch.Tensor)
    }
    if any(id(constant.untyped_storage()) in live for constant in constants):
        raise Bypass("its compiled code holds a live tensor, which a hit could only copy")
