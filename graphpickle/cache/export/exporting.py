"""torch.export, skipped when nothing that the trace could read has changed."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from graphpickle._compiler import Bypass
from graphpickle._compiler import trace_log as events
from graphpickle._compiler.introspect import tracers
from graphpickle.cache.export import stored_programs
from graphpickle.cache.export.request import Request
from graphpickle.cache.keys import derive, manifests
from graphpickle.cache.keys.dependencies import CurrentDevices
from graphpickle.cache.keys.entries import Entries, Match
from graphpickle.cache.keys.environment import identify
from graphpickle.cache.keys.profiling import require_hook
from graphpickle.cache.keys.watcher import Watcher
from graphpickle.cache.lookup import Bypassed, Hit, Miss, NewEntry, Task
from graphpickle.cache.policy import Policy
from graphpickle.pickler import Trusted

KIND = "export"


class ExportTask(Task[ExportedProgram]):
    def __init__(
        self,
        policy: Policy,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Mapping[str, Any],
        trusted: Trusted,
    ) -> None:
        self.label, self._family = identify(model)
        self._policy, self._request, self._trusted = policy, Request(model, args, kwargs, options), trusted

    def entries(self) -> Entries:
        self._observer = self._request.observer()
        return Entries(self._policy.store, KIND, self.label, self._family, self._observer)

    def load(self, match: Match) -> Hit[ExportedProgram]:
        objects = stored_programs.live_objects(match.observer, match.dependencies)
        program, seconds = stored_programs.unpack(match.found, self._request, objects, self._trusted)
        return Hit(program, match.key, seconds)

    def instead(self, found: Miss | Bypassed) -> None:
        """There is no uncompiled way to export, so `on_miss="eager"` builds."""
        if self._policy.on_miss == "raise":
            self._policy.miss(self.label, found.reasons)
            self._policy.raise_if_strict(
                self.label, found.reasons, found.cause if isinstance(found, Bypassed) else None
            )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        require_hook()
        self._watcher = watcher = Watcher(self._observer)

        def in_strict_export(frame: FrameType, event: str, _argument: object) -> None:
            if event == "call":  # Export drops Dynamo's guards, so what Dynamo interprets counts as run.
                watcher.interprets_unguarded(*tracers.interpreted(frame))

        started = time.perf_counter()
        with watcher.watching({"interpret": in_strict_export}):
            yield
        self._seconds = time.perf_counter() - started - watcher.overhead()
        self._policy.heard |= watcher.heard

    def build(self) -> ExportedProgram:
        request = self._request
        return torch.export.export(request.model, request.args, request.kwargs, **request.options)

    def plain(self) -> ExportedProgram:
        return self.build()

    def entry_for(self, value: ExportedProgram, entries: Entries) -> NewEntry:
        self._refuse_changes()
        log = self._watcher.log
        for event in (*derive.graph_events(value.graph_module), events.Needs(CurrentDevices())):
            log.append(event)
        trace = derive.Trace(log)
        derived = derive.derive(
            trace, self._observer, [item for item in value.constants.values() if isinstance(item, torch.Tensor)]
        )
        stages = manifests.in_stages(derived.observations, trace.words)
        objects = stored_programs.live_objects(
            derived.observer, [dependency for stage in stages for dependency in stage]
        )
        manifest, key = entries.key_and_manifest(stages, derived.observer)
        return NewEntry(key, manifest, stored_programs.pack(value, self._request, objects, self._seconds))

    def _refuse_changes(self) -> None:
        """A hit runs none of the model's code, so it would not repeat a change to the model, the inputs or torch."""
        before, after = self._observer.given, self._request.observer().given
        for name in before | after:
            if before.get(name) != after.get(name):
                raise Bypass(f"its trace changes {name}, which a hit would not")

    def difference(self, hit: Hit[ExportedProgram], fresh: ExportedProgram) -> str | None:
        from graphpickle.tools.compare import differences

        # Metadata holds line numbers, which may move without a miss. What it says of the values is compared apart.
        found = differences(hit.value, fresh, meta=False) or stored_programs.value_differences(hit.value, fresh)
        return found[0] if found else None
