"""The key of one frame: what is known of it before a trace, and the recipe that a trace leaves."""

import inspect
import sys
from types import CodeType

import torch

from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.artifacts import StoredFrame
from graphpickle.cache.compile.checks import FrameProber, path_of
from graphpickle.cache.compile.graphs import CompiledGraph
from graphpickle.cache.compile.job import Job
from graphpickle.cache.compile.paths import Paths
from graphpickle.cache.compile.torch_private import hooking
from graphpickle.cache.compile.torch_private.aliases import Aliases
from graphpickle.cache.compile.torch_private.bytecode import Bytecode, portable_bytecode
from graphpickle.cache.compile.torch_private.guards import Translator, helpers
from graphpickle.cache.compile.torch_private.hooking import Frame, Outcome
from graphpickle.cache.compile.torch_private.recording import Recording, continuation_point, original_code
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.describe import Describer, is_immutable
from graphpickle.cache.keys.environment import KEY_SCHEME, identify
from graphpickle.cache.keys.indexes import Parts
from graphpickle.cache.keys.origins import digest
from graphpickle.cache.keys.probes import PREPARATION
from graphpickle.cache.keys.torch_private import state
from graphpickle.cache.keys.variants import Variants

# Whether Dynamo leaves a frame to Python does not depend on sizes.
_ABOUT_SIZES = ("tensor", "marks of")


class FrameKey:
    def __init__(self, job: Job, frame: Frame) -> None:
        if not job.policy.store.holds_code():
            raise Uncacheable("the store may hold no code")
        if unusual := state.unusual_mode():
            raise Uncacheable(unusual)
        self.frame, self.label = frame, self.label_of(job, frame)
        models = {name: value for name, value in sorted(frame.locals.items()) if _is_model(name, value)}
        # A class made for one module, as parametrizations do, refers back to that module and so to its weights.
        modules = {
            id(module): f"{name}.{path}"
            for name, model in models.items()
            if isinstance(model, torch.nn.Module)
            for path, module in model.named_modules()
        }
        describe = Describer(modules, in_classes_only=True)
        self.prober = FrameProber(describe, Paths(frame.locals, frame.globals, helpers()))
        job.give_surroundings(self.prober)
        code = original_code(frame.code)
        with self.prober.giving("the frame") as parts:
            parts["code"] = "" if hooking.is_entry(code) else describe(code)
            parts["argument fullgraph"] = str(frame.is_whole)
            parts["buckets"] = str(hooking.bucket_bytes() if frame.splitter and job.splits_for_ddp else None)
        place = (_name_of(code, frame), continuation_point(frame.code))
        family = digest(repr((KEY_SCHEME, place, [identify(model) for model in models.values()])))
        self.variants = Variants(job.policy.store, artifacts.KIND, self.label, family, self.prober)

    @staticmethod
    def label_of(job: Job, frame: Frame) -> str:
        code = original_code(frame.code)
        if hooking.is_entry(code) and job.label:
            return job.label
        wrapped = frame.locals.get("fn") if code.co_name == "inner" else None  # torch's wrapper of its own modules
        return identify(wrapped)[0] if callable(wrapped) else _name_of(code, frame)

    @staticmethod
    def case_of(frame: Frame) -> str:
        """Roughly which variant a call needs."""

        def outline(value: object, depth: int) -> object:
            if type(value) is torch.Tensor:
                return tuple(value.shape), value.dtype, value.device.type
            if type(value) in (tuple, list, dict) and depth:
                items = value.values() if isinstance(value, dict) else value
                return [outline(item, depth - 1) for item in items]  # type: ignore[attr-defined]
            return value if is_immutable(value) else type(value).__name__

        return digest(repr((torch.is_grad_enabled(), outline(frame.locals, 3))))

    def has_inputs_with_gradients(self) -> bool:
        paths = self.prober.paths
        return any(paths.value(path_of(subject)).requires_grad for subject in self.prober.subjects("tensor"))


def recipe_of(
    key: FrameKey, recording: Recording, outcome: Outcome, graph: CompiledGraph | None, seconds: float
) -> tuple[Parts, StoredFrame]:
    """What a trace depended on, and what to store of it."""
    frame, attempt, reads, guarded = key.frame, recording.attempt, recording.reads, outcome.guarded_code
    assert attempt is not None
    if guarded is None and (graph is not None or hooking.hides_errors()):
        raise Uncacheable("Dynamo gave up on it after an error")
    added = Aliases(attempt, key.prober.paths, recording.globals_before)
    translator = Translator(attempt, key.prober.paths, added, {*reads.executed, *(graph.codes if graph else ())})
    probes = translator.guards()
    live_tensors = []
    code: Bytecode | hooking.Skip
    if guarded is None:
        code = hooking.skip_of(outcome)
        probes = [probe for probe in probes if probe[0] not in _ABOUT_SIZES]
    else:
        for live in graph.live if graph else ():
            found = translator.live_tensor(live.source, live.tensor)
            live_tensors.append(found[0][1])
            probes = found + probes
        probes += translator.size_guards(bool(graph and graph.mutates_inputs))
        code = portable_bytecode(guarded.code, frame.code, attempt, added)
    reads.strings |= recording.strings()
    probes += translator.unguarded(reads.word_list(), reads.names)
    for probe in (*added.probes, *probes):
        reads.add(probe)
    for module in attempt.pathless:
        reads.passes_on(module)
    if any(value is sys.modules for value, _ in attempt.wrapped.values()):
        reads.add(("imported modules", reads.word_list(strings_only=True)))
    reads.include(graph.probes if graph else {})
    parts = reads.finish()
    for (kind, subject), text in parts.items():
        if kind == "condition" and text != "True":
            raise Uncacheable(f"the guard {subject} cannot be checked outside Dynamo")
    preparations = {(PREPARATION, added.replaced_in(expression)): "done" for expression in recording.preparations}
    parts = {**preparations, **parts}
    is_whole_call = hooking.is_entry(frame.code) and attempt.reached_the_end
    return parts, StoredFrame(
        code, graph.name if graph else None, live_tensors, is_whole_call, frame.sizes_seen(), seconds
    )


def _is_model(name: str, value: object) -> bool:
    is_wrapped = name in ("model", "fn") and (inspect.isroutine(value) or callable(value))
    return is_wrapped or issubclass(type(value), torch.nn.Module | torch.optim.Optimizer)


def _name_of(code: CodeType, frame: Frame) -> str:
    name = "call" if hooking.is_entry(code) else getattr(code, "co_qualname", code.co_name)
    return f"{frame.globals.get('__name__')}.{name}"
