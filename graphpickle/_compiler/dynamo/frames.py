"""The cache's place in Dynamo: between the callback that is asked about each frame and the converter that traces it.

Everything around that stays torch's own, such as stances, the look-up of guards and the steps of CUDA graphs.
"""

import builtins
import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Container, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, _FrameAction, _FrameExecStrategy, set_eval_frame
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.nn.parallel import DistributedDataParallel

from graphpickle._compiler.dynamo.patch import patched
from graphpickle._compiler.introspect.tracers import hide_from_dynamo

Outcome = ConvertFrameReturn
"""What Dynamo is told to do with a frame."""
Skip = tuple[int, int, bool]
"""A decision to leave a frame to Python: the action for it, that for its callees, and whether later calls do too."""
SizeHistory = dict[str, Any]
"""By source, the sizes that Dynamo has seen. A size that has had two values becomes dynamic."""

_TRACE_SETTINGS = {
    "skip_guards_on_constant_func_defaults": False,
    "record_runtime_overhead": False,  # It adds two calls to every run, for one line in a profile.
    "assume_dunder_attributes_remain_unchanged": False,
    # Dynamo would count the variants of every wrapper of the same code. `Frame.is_at_limit` counts those of one.
    "recompile_limit": 1 << 20,
    "accumulated_recompile_limit": 1 << 20,
}
_STANCES_WITHOUT_COMPILING = ("fail_on_recompile", "eager_on_recompile")
_numbers = itertools.count()


class Converter:
    """Takes the place of Dynamo's converter, `inner`, and hands each frame to `convert`."""

    def __init__(self, inner: Any, convert: Callable[["Frame"], Outcome], under_ddp: bool = False) -> None:
        self.inner, self.under_ddp, self._convert = inner, under_ddp, convert
        self.fullgraph = not hasattr(inner, "_inner_convert")
        self._torchdynamo_orig_backend = inner._torchdynamo_orig_backend

    def __call__(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int = 0) -> Outcome:
        def trace() -> Outcome:
            return self.inner(frame, cache_entry, hooks, frame_state, skip=skip + 1)

        if frame.f_code.co_flags & inspect.CO_GENERATOR or not convert_frame.has_tensor_in_frame(frame):
            # Dynamo skips generators and frames without tensors. With `fullgraph=True`, let it raise its own error.
            return trace() if self.fullgraph else Outcome()
        wrapped = Frame(frame, frame_state, trace, self)
        try:
            outcome = self._convert(wrapped)
            if guards := guards_of(outcome):
                guards.guard_fail_fn = hooks.guard_fail_fn
            return outcome
        finally:
            vars(wrapped).clear()  # Whatever still refers to it must not keep the inputs alive.

    def __reduce__(self) -> tuple[Any, ...]:
        """A compiled module pickles with its callback. It gets torch's own, which does not carry the cache's secret."""
        return copy.copy, (self.inner,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Converter":
        return self

    def _clone_with_backend(self, splitter: Any) -> "Converter":
        """Dynamo calls this under DistributedDataParallel. The cache's backend does the splitting itself."""
        return Converter(self.inner, self._convert, under_ddp=True)


class _WouldTrace(BaseException):
    """Dynamo would catch an ordinary exception."""


class Frame:
    """One call of one function, which no variant in memory fits."""

    def __init__(self, frame: Any, frame_state: Any, trace: Callable[[], Outcome], converter: Converter) -> None:
        self.code: CodeType = frame.f_code
        self.locals: dict[str, Any] = frame.f_locals
        self.globals: dict[str, Any] = frame.f_globals
        self.fullgraph = converter.fullgraph
        self.trace = trace
        """Lets Dynamo convert the frame."""
        self._frame, self._state, self._converter = frame, frame_state, converter

    def bucket_bytes(self) -> int | None:
        """The size at which DistributedDataParallel wants this frame's graph split, if it does."""
        if not self._converter.under_ddp:
            return None
        return DistributedDataParallel._get_active_ddp_module().bucket_bytes_cap  # type: ignore[union-attr]

    def outcome_without_tracing(self) -> Outcome | None:
        """What Dynamo does with the frame if it skips it unseen. None if it would start to trace."""

        def stop(*args: object, **kwargs: object) -> None:
            raise _WouldTrace

        with patched(convert_frame, "_compile", stop), contextlib.suppress(_WouldTrace):
            return self.trace()
        return None

    def is_at_limit(self, owner: int, limit: int | None) -> int | None:
        """The limit of variants, if `owner` has that many of this frame in memory."""
        config = torch._dynamo.config
        managers: list[Any] = [entry.guard_manager for entry in _debug_get_cache_entry_list(self.code)]
        owned = [manager for manager in managers if getattr(manager, "owner", None) == owner]
        if len(owned) >= config.accumulated_recompile_limit:
            return config.accumulated_recompile_limit
        limit = limit or config.recompile_limit
        return limit if sum(not getattr(manager, "dead_objects", None) for manager in owned) >= limit else None

    def past_the_limit(self, limit: int) -> Outcome:
        if self.fullgraph or torch._dynamo.config.fail_on_recompile_limit_hit:
            raise torch._dynamo.exc.FailOnRecompileLimitHit(
                f"recompile_limit ({limit}) reached for {self.code.co_name}"
            )
        return run_uncompiled()

    def outcome_of_stance(self) -> Outcome | None:
        """What the stance does in place of compiling, if it forbids that."""
        stance = eval_frame._stance.stance
        if stance == "fail_on_recompile":
            fail: Any = eval_frame._callback_from_stance(self._converter)  # type: ignore[arg-type]
            return fail(self._frame)
        strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)
        return Outcome(strategy, apply_to_code=False) if stance == "eager_on_recompile" else None

    def run_instead(self, code: CodeType, guards: Any) -> Outcome:
        orig_code_map[code] = self.code
        convert_frame.output_codes.add(code)
        number = convert_frame.get_compile_id(self._state)
        return wrap_guarded_code(GuardedCode(code, guards, number, f"Torch-Compiled Region: {number}"))

    def size_history(self, sources: Container[str]) -> SizeHistory:
        """For these sources only: others may hold the dict keys of earlier requests."""
        return copy.deepcopy({name: sizes for name, sizes in self._sizes().items() if name in sources})

    def learn_sizes(self, history: SizeHistory) -> None:
        sizes = self._sizes()
        for name, entry in history.items():
            sizes[name] |= copy.deepcopy(entry)

    @contextlib.contextmanager
    def with_size_history(self, history: SizeHistory) -> Iterator[None]:
        """Make Dynamo choose the dynamic sizes that it chose for a stored trace."""
        before = self.size_history(self._sizes())
        self._sizes().clear()
        self._sizes().update(copy.deepcopy(history))
        try:
            yield
        finally:
            self.learn_sizes(before)

    def _sizes(self) -> SizeHistory:
        takes_closure = "closure" in inspect.signature(pgo.CodeId.make).parameters  # after torch 2.11
        identity = pgo.CodeId.make(self.code, self._frame.closure) if takes_closure else pgo.CodeId.make(self.code)
        return pgo.get_code_state()[identity].automatic_dynamic


def tracing_for_storage() -> contextlib.AbstractContextManager[None]:
    """Within this, Dynamo guards things that it would otherwise take to be constant."""
    return torch._dynamo.config.patch(_TRACE_SETTINGS)  # type: ignore[attr-defined]


def with_recompile_limit(limit: int | None) -> contextlib.AbstractContextManager[None]:
    return torch._dynamo.config.patch({"recompile_limit": limit} if limit else {})  # type: ignore[attr-defined]


def run_uncompiled() -> Outcome:
    """Python runs this call and its callees. Later calls are still looked up."""
    return Outcome(_FrameExecStrategy(_FrameAction.RUN_ONLY, _FrameAction.RUN_ONLY), apply_to_code=False)


def skip_of(outcome: Outcome) -> Skip:
    strategy = outcome.frame_exec_strategy
    return int(strategy.cur_action), int(strategy.recursive_action), outcome.apply_to_code


def skipping(skip: Skip) -> Outcome:
    return Outcome(_FrameExecStrategy(_FrameAction(skip[0]), _FrameAction(skip[1])), apply_to_code=skip[2])


def code_of(outcome: Outcome) -> CodeType | None:
    """The bytecode that replaces the frame's. None if Python runs the frame."""
    return outcome.guarded_code.code if outcome.guarded_code else None


def guards_of(outcome: Outcome) -> Any:
    return outcome.guarded_code and outcome.guarded_code.guard_manager


def set_guards(outcome: Outcome, guards: Any) -> None:
    assert outcome.guarded_code is not None
    outcome.guarded_code.guard_manager = guards


def set_owner(outcome: Outcome, owner: int) -> None:
    """Count the variant towards the limit of `owner`."""
    if guards := guards_of(outcome):
        guards.owner = owner


def hides_errors() -> bool:
    return torch._dynamo.config.suppress_errors


def original_code(code: CodeType) -> CodeType:
    """For a resume function, the function that it continues after a graph break."""
    metadata = ContinueExecutionCache.generated_code_metadata.get(code)
    return metadata.code if metadata else code


def resume_point(code: CodeType) -> str:
    """Where a resume function starts, and with what on its stack. Its own bytecode holds counters of this process."""
    generated = ContinueExecutionCache.cache.get(original_code(code)) or {}
    return next((repr(key) for key, candidate in generated.items() if candidate is code), "")


def intercept(context: Any, convert: Callable[[Frame], Outcome]) -> None:
    """`context` is what `torch._dynamo.optimize` returned. Where Dynamo is switched off, it has no callback."""
    if callback := getattr(context, "callback", None):
        callback._torchdynamo_orig_backend = Converter(callback._torchdynamo_orig_backend, convert)


def _call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def is_entry_point(code: CodeType) -> bool:
    return code.co_filename == __file__ and code.co_name.startswith("cached_call")


def _globals_of(model: Any) -> dict[str, Any]:
    """Dynamo reaches the traced frame's globals directly, and others only if their module can be imported."""
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if not inspect.isroutine(function):
        function = getattr(function, "func", type(function).__call__)
    return getattr(inspect.unwrap(function), "__globals__", {"__name__": __name__, "__builtins__": builtins})


def compiled_call(
    model: Any, backend: Any, convert: Callable[[Frame], Outcome], fullgraph: bool, dynamic: bool | None
) -> Callable[..., Any]:
    """A function that calls `model` from a frame of its own, the entry point.

    With the model as an argument of that frame, its hooks, closure and defaults are guarded like any input. Dynamo
    keeps variants and size histories by code object, so each entry point gets a new one.
    """
    entry = FunctionType(_call.__code__.replace(co_name=f"cached_call_{next(_numbers)}"), _globals_of(model))
    with backend.resolving():
        context: Any = eval_frame.optimize(backend, nopython=fullgraph, dynamic=dynamic)
    intercept(context, convert)
    usual = context(entry)

    def despite_stance(*call: Any) -> Any:
        """These stances take the callback away, and with it the look-up of stored entries."""
        previous = set_eval_frame(context.callback)
        try:
            return entry(*call)
        finally:
            set_eval_frame(previous)

    def run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or is_exporting() or (args and type(args[0]) is Proxy):
            return model(*args, **kwargs)  # An outer trace takes in the original.
        if eval_frame._stance.stance in _STANCES_WITHOUT_COMPILING and usual is not entry:
            return context(despite_stance)(model, args, kwargs)
        return usual(model, args, kwargs)

    hide_from_dynamo(despite_stance.__code__, with_callees=False)
    return run
