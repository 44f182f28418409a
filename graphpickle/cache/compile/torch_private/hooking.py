"""The cache's place in Dynamo: between the callback that is asked about each frame and the converter that traces it.

Everything around that stays torch's own, such as stances, the look-up of guards and the steps of CUDA graphs.
"""

import builtins
import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, _FrameAction, _FrameExecStrategy, set_eval_frame
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._dynamo.utils import orig_code_map
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.nn.parallel import DistributedDataParallel

from graphpickle.cache.keys.torch_private.tracers import hide_from_dynamo

Outcome = ConvertFrameReturn
"""What Dynamo is told to do with a frame."""
Skip = tuple[int, int, bool]
"""A decision to leave a frame to Python: the action for it, that for its callees, and whether that holds for good."""

_TRACE_SETTINGS = {
    "skip_guards_on_constant_func_defaults": False,
    "record_runtime_overhead": False,  # It adds two calls to every run, for one line in a profile.
    "assume_dunder_attributes_remain_unchanged": False,
    # Dynamo would count the variants of every wrapper of the same code. `Frame.is_at_limit` counts those of one.
    "recompile_limit": 1 << 20,
    "accumulated_recompile_limit": 1 << 20,
}
_WITHOUT_COMPILING = ("fail_on_recompile", "eager_on_recompile")
_numbers = itertools.count()


class Converter:
    """Takes the place of Dynamo's converter, `inner`, and hands each frame to `convert`."""

    def __init__(self, inner: Any, convert: Callable[["Frame"], Outcome], splitter: Any = None) -> None:
        self.inner, self.splitter, self._convert = inner, splitter, convert
        self.is_whole = not hasattr(inner, "_inner_convert")
        self._torchdynamo_orig_backend = inner._torchdynamo_orig_backend

    def __call__(self, frame: Any, cache_entry: Any, hooks: Any, frame_state: Any, skip: int = 0) -> Outcome:
        def trace() -> Outcome:
            return self.inner(frame, cache_entry, hooks, frame_state, skip=skip + 1)

        if frame.f_code.co_flags & inspect.CO_GENERATOR or not convert_frame.has_tensor_in_frame(frame):
            return trace() if self.is_whole else Outcome()  # Dynamo passes over these, and fullgraph says why.
        return self._convert(Frame(frame, frame_state, trace, self))

    def __reduce__(self) -> tuple[Any, ...]:
        """A compiled module pickles with its callback. That becomes torch's own, and so carries no secret."""
        return copy.copy, (self.inner,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Converter":
        return self

    def _clone_with_backend(self, splitter: Any) -> "Converter":
        """Dynamo calls this under DistributedDataParallel, with a backend that splits a graph at each bucket."""
        return Converter(self.inner, self._convert, splitter)


class Frame:
    def __init__(self, frame: Any, frame_state: Any, trace: Callable[[], Outcome], converter: Converter) -> None:
        self.code: CodeType = frame.f_code
        self.locals: dict[str, Any] = frame.f_locals
        self.globals: dict[str, Any] = frame.f_globals
        self.splitter: Callable[..., Any] | None = converter.splitter
        self.is_whole = converter.is_whole
        """Whether a graph break is an error."""
        self._trace = trace
        self._frame, self._state, self._converter = frame, frame_state, converter

    def trace(self) -> Outcome:
        config: Any = torch._dynamo.config
        with config.patch({name: value for name, value in _TRACE_SETTINGS.items() if name in config._config}):
            return self._trace()

    def is_at_limit(self, owner: object, limit: int | None) -> int | None:
        """The limit of variants, if `owner` has as many of this frame in memory."""
        limit = limit or torch._dynamo.config.recompile_limit
        entries = _debug_get_cache_entry_list(self.code)
        return (
            limit if sum(getattr(entry.guard_manager, "owner", None) == owner for entry in entries) >= limit else None
        )

    def refuse_another_variant(self, limit: int) -> Outcome:
        """Python runs this call. torch would stop asking about the frame, and later calls may still find an entry."""
        if self.is_whole or torch._dynamo.config.fail_on_recompile_limit_hit:
            raise torch._dynamo.exc.FailOnRecompileLimitHit(
                f"recompile_limit ({limit}) reached for {self.code.co_name}"
            )
        return Outcome(_FrameExecStrategy(_FrameAction.RUN_ONLY, _FrameAction.RUN_ONLY), apply_to_code=False)

    def refuse_by_stance(self) -> Outcome | None:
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

    def sizes_seen(self) -> dict[str, Any]:
        """What Dynamo has seen of each input's sizes. A size that has had two values becomes dynamic."""
        return copy.deepcopy(dict(self._sizes()))

    def learn_sizes(self, seen: dict[str, Any]) -> None:
        sizes = self._sizes()
        for name, entry in seen.items():
            sizes[name] |= copy.deepcopy(entry)

    @contextlib.contextmanager
    def having_seen_only(self, seen: dict[str, Any]) -> Iterator[None]:
        before = self.sizes_seen()
        self._sizes().clear()
        self._sizes().update(copy.deepcopy(seen))
        try:
            yield
        finally:
            self.learn_sizes(before)

    def _sizes(self) -> dict[str, Any]:
        takes_closure = "closure" in inspect.signature(pgo.CodeId.make).parameters
        identity = pgo.CodeId.make(self.code, self._frame.closure) if takes_closure else pgo.CodeId.make(self.code)
        return pgo.get_code_state()[identity].automatic_dynamic


def skip_of(outcome: Outcome) -> Skip:
    strategy = outcome.frame_exec_strategy
    return int(strategy.cur_action), int(strategy.recursive_action), outcome.apply_to_code


def skipping(skip: Skip) -> Outcome:
    return Outcome(_FrameExecStrategy(_FrameAction(skip[0]), _FrameAction(skip[1])), apply_to_code=skip[2])


def hides_errors() -> bool:
    return torch._dynamo.config.suppress_errors


def bucket_bytes() -> int:
    return DistributedDataParallel._get_active_ddp_module().bucket_bytes_cap  # type: ignore[union-attr]


def intercept(context: Any, convert: Callable[[Frame], Outcome]) -> None:
    """`context` is what `torch._dynamo.optimize` returned. Where Dynamo is switched off, it has no callback."""
    if callback := getattr(context, "callback", None):
        callback._torchdynamo_orig_backend = Converter(callback._torchdynamo_orig_backend, convert)


def _call(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def is_entry(code: CodeType) -> bool:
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
    """A function that calls `model` from a frame of its own, the entry.

    With the model as an argument of that frame, its hooks, closure and defaults are guarded like any input. Dynamo
    keeps variants and learns sizes by code, so each entry has its own.
    """
    entry = FunctionType(_call.__code__.replace(co_name=f"cached_call_{next(_numbers)}"), _globals_of(model))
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
        if eval_frame._stance.stance in _WITHOUT_COMPILING and usual is not entry:
            return context(despite_stance)(model, args, kwargs)
        return usual(model, args, kwargs)

    hide_from_dynamo(despite_stance.__code__, with_callees=False)
    return run
