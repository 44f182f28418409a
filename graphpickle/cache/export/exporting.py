"""torch.export, skipped when nothing that the trace could read has changed."""

import logging
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from graphpickle._collector import without_collector
from graphpickle._torch.modes import keeping_switches
from graphpickle.cache.export import stored_programs
from graphpickle.cache.export.request import Request
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.environment import identify
from graphpickle.cache.keys.reads import Reads
from graphpickle.cache.keys.torch_private import tracers
from graphpickle.cache.keys.variants import Match, Variants
from graphpickle.cache.keys.watching import Watcher
from graphpickle.cache.policy import Policy
from graphpickle.errors import GraphPickleError, UsageError
from graphpickle.pickler import Trusted

log = logging.getLogger("graphpickle.cache")


def cached_export(
    policy: Policy,
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    trusted: Trusted,
    options: Mapping[str, Any],
) -> ExportedProgram:
    if not isinstance(model, nn.Module):
        raise UsageError(f"a {type(model).__name__} cannot be exported", remedy="Wrap it in a torch.nn.Module.")
    if not isinstance(args, tuple):
        raise UsageError(f"args is a {type(args).__name__}", remedy="Pass a tuple of example inputs, such as (x,).")
    request = Request(model, args, dict(kwargs or {}), options)
    return keeping_switches(_Export(policy, request, trusted).obtain)


class _Export:
    def __init__(self, policy: Policy, request: Request, trusted: Trusted) -> None:
        self._policy, self._request, self._trusted = policy, request, trusted
        self._started = time.perf_counter()
        self._label, family = identify(request.model)
        self._variants = Variants(policy.store, "export", self._label, family, request.prober)

    def obtain(self) -> ExportedProgram:
        try:
            without_collector(self._request.give)
            loaded = without_collector(self._load)
        except Uncacheable as error:
            self._policy.require_building(self._label, [f"it cannot be cached: {error}"])
            self._not_cached(error)
            return self._request.export()
        if loaded is None:
            with self._variants.building():
                if (loaded := self._load()) is None:
                    self._policy.miss(self._label, self._variants.reasons)
                    return self._store(*self._trace())
        match, program, seconds = loaded
        if self._policy.verify:
            return self._verified(match, program)
        self._policy.tally.hit(self._label, seconds - (time.perf_counter() - self._started))
        return program

    def _load(self) -> tuple[Match, ExportedProgram, float] | None:
        for match in self._variants.search():
            try:
                return match, *stored_programs.unpack(match.found, self._request, self._trusted)
            except (GraphPickleError, ValueError, TypeError, LookupError) as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %s", self._label, error)
        return None

    def _verified(self, match: Match, stored: ExportedProgram) -> ExportedProgram:
        from graphpickle.tools.compare import differences

        program, reads, seconds = self._trace()
        # Metadata holds line numbers, which may move without a miss. What it says of the values is compared apart.
        found = differences(stored, program, meta=False) or stored_programs.value_differences(stored, program)
        if not found:
            self._policy.tally.hit(self._label)
            return program
        self._policy.mismatch(self._label, found[0])
        self._variants.withdraw(match.name)
        return self._store(program, reads, seconds)

    def _trace(self) -> tuple[ExportedProgram, Reads, float]:
        reads, started = Reads(self._request.prober), time.perf_counter()

        def in_strict_export(frame: FrameType, event: str, _argument: object) -> None:
            if event == "call":  # Export drops Dynamo's guards, so what Dynamo interprets counts as run.
                reads.interprets_unguarded(*tracers.interpreted(frame))

        with Watcher(reads, {tracers.INTERPRET: in_strict_export}).watching():
            program = self._request.export()
        return program, reads, time.perf_counter() - started

    def _store(self, program: ExportedProgram, reads: Reads, seconds: float) -> ExportedProgram:
        try:
            reads.calls(program.graph_module)
            parts = reads.finish([value for value in program.constants.values() if isinstance(value, torch.Tensor)])
            body = stored_programs.pack(program, self._request, reads.holders(), seconds)
            self._variants.add(parts, body)
        except (Uncacheable, GraphPickleError) as error:
            self._not_cached(error)
        return program

    def _not_cached(self, error: Exception) -> None:
        self._policy.say_once(logging.WARNING, f"the export of {self._label} is not cached: {error}")
