"""Sends each call of a compiled function to the best that can be done for it."""

import functools
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from graphpickle.cache.compile.job import Job, brief
from graphpickle.cache.compile.single_graphs import CachingBackend
from graphpickle.cache.compile.torch_private import capture as compile_capture
from graphpickle.cache.compile.whole_calls import Variant, WholeCalls
from graphpickle.cache.keys.torch_private import state as compile_state
from graphpickle.cache.keys.torch_private.values import Uncacheable
from graphpickle.cache.stores.store import Store
from graphpickle.cache.tally import Tally

_BACKEND_OPTIONS = frozenset({"backend", "mode", "options"})
_WHOLE_CALL_OPTIONS = _BACKEND_OPTIONS | {"fullgraph", "dynamic", "name", "recompile_limit"}


class Dispatcher:
    """In order: a variant in memory, a stored one, a new one, graph-by-graph caching, plain torch.compile."""

    def __init__(self, store: Store, tally: Tally, model: Any, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        self._job = Job(store, tally, model, options)
        self._whole = WholeCalls(self._job, model)
        self._variants: list[Variant] = []
        self._lock = threading.RLock()
        self._in_pieces = False

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        stance = compile_state.stance()
        if stance == "force_eager":
            return self._model(*args, **kwargs)
        if unusual := compile_state.unusual_mode():
            self._job.say_once(logging.WARNING, f"is not cached while {unusual}")
            return self._uncached(*args, **kwargs)
        call = {"model": self._model, "args": args, "kwargs": kwargs}
        if variant := self._in_memory(call):
            return variant.run(self._model, args, kwargs)
        if self._in_pieces:
            return self._by_graph(*args, **kwargs)
        try:
            variant = self._obtain(call, may_compile=stance == "default")
        except Exception as error:
            reason = brief(error)
            if compile_capture.is_graph_break(error):
                reason = f"it has a graph break ({reason.partition(': ')[2]})"
        else:
            return variant.run(self._model, args, kwargs) if variant else self._uncached(*args, **kwargs)
        # If the fault is the caller's, this raises torch.compile's own error, and nothing is remembered.
        result = self._by_graph(*args, **kwargs)
        self._in_pieces = True
        self._job.say_once(logging.WARNING, f"is cached graph by graph, so Dynamo runs in every process: {reason}")
        return result

    def _in_memory(self, call: dict[str, Any]) -> Variant | None:
        modes = compile_state.modes()
        for variant in self._variants:
            if variant.modes == modes and variant.fits(call):
                return variant
        return None

    def _obtain(self, call: dict[str, Any], may_compile: bool) -> Variant | None:
        if unknown := sorted(
            name for name, value in self._options.items() if value and name not in _WHOLE_CALL_OPTIONS
        ):
            raise Uncacheable(f"{unknown[0]}= works only inside torch.compile")
        with self._lock:
            if variant := self._in_memory(call):
                return variant
            limit = self._options.get("recompile_limit") or compile_state.recompile_limit()
            if len(self._variants) >= limit:
                raise Uncacheable(f"it has reached torch's limit of {limit} variants")
            if self._job.store.holds_code() and (variant := self._whole.obtain(call, may_compile)):
                self._variants = [variant, *self._variants]
            return variant

    @functools.cached_property
    def _by_graph(self) -> Callable[..., Any]:
        if not self._job.store.holds_code():
            return self._uncached
        options = {name: value for name, value in self._options.items() if name not in _BACKEND_OPTIONS}
        return torch.compile(self._model, backend=CachingBackend(self._job), **options)

    @functools.cached_property
    def _uncached(self) -> Callable[..., Any]:
        return torch.compile(self._model, **self._options)
