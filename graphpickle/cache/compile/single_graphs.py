"""Caching graph by graph, as a backend of torch.compile. Dynamo still runs; a hit skips the compilers."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.job import Job, brief
from graphpickle.cache.compile.torch_private import backends as compile_backends
from graphpickle.cache.keys import reads
from graphpickle.cache.keys.describe import Describer
from graphpickle.cache.keys.torch_private import values as compile_values
from graphpickle.cache.keys.torch_private.values import Uncacheable
from graphpickle.cache.keys.variants import Variants
from graphpickle.errors import GraphPickleError

log = logging.getLogger("graphpickle.cache")


class CachingBackend:
    def __init__(self, job: Job) -> None:
        self._job = job

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        job, describe = self._job, Describer()
        try:
            job.backend.require_storable(graph)
            variants = self._variants(graph, inputs, describe)
        except (Uncacheable, GraphPickleError) as error:
            job.say_once(logging.WARNING, f"has a graph that is compiled but not cached: {brief(error)}")
            return job.backend(graph, inputs)
        # No lock: Dynamo holds its own here, and another thread may hold ours while it waits for Dynamo's.
        return self._load(variants, inputs, describe) or self._compile(variants, graph, inputs, describe)

    def _variants(self, graph: torch.fx.GraphModule, inputs: list[Any], describe: Describer) -> Variants:
        from graphpickle.tools.fingerprint import fingerprint

        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        with compile_values.outside_modes():
            outlines = [(type(t), compile_values.tensor_kind(t), compile_values.inner_tensors(t)[1]) for t in tensors]
            sharing = (compile_values.first_of_each(*tensors), compile_values.shared_memory(*tensors))
            family = fingerprint(graph, weights=True)
        given = {
            "inputs": describe(outlines),
            "overlap of inputs": describe(sharing),
            "static inputs": describe(compile_backends.static_addresses(graph)),
            "functions that the graph calls": describe(artifacts.foreign_targets(graph)),
        }
        return self._job.variants(family, describe, given)

    def _load(self, variants: Variants, inputs: list[Any], describe: Describer) -> Callable[..., Any] | None:
        def observe(probe: reads.Probe, authentic: bool) -> str:
            if probe[0] == "sizes":
                return str(compile_backends.sizes_satisfy(probe[1], inputs))
            return reads.observe(probe, describe, authentic)

        for match in variants.search(observe):
            try:
                compiled, conditions = artifacts.unpack(match.found.body, self._job.backend)
            except Exception as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %r", self._job.label, error)
                continue
            compile_backends.guard_sizes(conditions, inputs)
            self._job.tally.hit(self._job.label)
            return compiled
        return None

    def _compile(
        self, variants: Variants, graph: torch.fx.GraphModule, inputs: list[Any], describe: Describer
    ) -> Callable[..., Any]:
        job, watched, guards = self._job, reads.Reads(describe), compile_backends.count_overlap_guards()
        compiled = artifacts.compile_watched(job.backend, graph, inputs, watched)
        job.tally.miss(job.label, variants.reasons)
        with job.storing(), compile_values.outside_modes():
            if compile_backends.count_overlap_guards() != guards:
                raise Uncacheable("its inputs overlap in a way that only this process can guard")
            conditions = compile_backends.size_conditions(inputs)
            variants.add({**watched.finish(), ("sizes", conditions): "True"}, artifacts.pack(compiled, conditions))
        return compiled
