"""`GraphCache.activate`: torch.compile itself goes through the cache.

`graphpickle run` activates it in the middle of torch's own imports, so the rest of the cache is imported on first use.
"""

from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any

from graphpickle._compiler import Bypass
from graphpickle._compiler.dynamo import patch
from graphpickle.cache.lookup import step_aside
from graphpickle.cache.policy import Policy

if TYPE_CHECKING:
    from graphpickle.cache.compile.converter import CachingConverter

# The arguments of `torch._dynamo.optimize` that a key covers, or that cannot change a trace.
_KNOWN_ARGUMENTS = {
    "nopython",
    "disable",
    "dynamic",
    "recompile_limit",
    "isolate_recompiles",
    "error_on_graph_break",
    "guard_fail_fn",
}


class Activation:
    """What `GraphCache.activate` returns. It is active until `close()`, or the end of its `with` block.

    If several are active, the latest counts. What was compiled meanwhile goes on using the cache afterwards.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._converters: list[CachingConverter] = []
        try:
            if not policy.is_disabled:
                patch.start(self._optimize)
        except Exception as error:
            step_aside(policy, "torch.compile", error)

    def close(self) -> None:
        """Give torch.compile back to torch. Closing again does nothing."""
        patch.stop(self._optimize)

    def report_to(self, listener: Callable[[int, int, float], None]) -> None:
        """Call `listener(hits, misses, seconds_saved)` with each addition to the cache's counts."""
        self._policy.listeners.append(listener)

    def __enter__(self) -> "Activation":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _optimize(self, optimize: patch.Optimize, backend: Any, arguments: dict[str, Any]) -> Any:
        try:
            converter = self._converter_for(backend, arguments)
            others = {name: value for name, value in arguments.items() if name != "recompile_limit"}
            with converter.backend.resolving():
                context = optimize(converter.backend, **others)
            converter.attach_to(context)
            return context
        except Exception as error:
            plain = optimize(backend, **arguments)  # If the arguments are at fault, this raises torch's own error.
            step_aside(self._policy, "torch.compile", error)
            return plain

    def _converter_for(self, compiler: object, arguments: dict[str, Any]) -> "CachingConverter":
        """Equal arguments get the same one, so that repeated blocks share their variants as they do in torch."""
        from graphpickle.cache.self_test import require_working_torch

        require_working_torch(self._policy)
        from graphpickle._compiler.inductor.backends import Backend
        from graphpickle.cache.compile.converter import CachingConverter

        for name in sorted(arguments.keys() - _KNOWN_ARGUMENTS):
            if arguments[name] is not None:
                raise Bypass(f"it is compiled with {name}")
        backend, limit = Backend.for_optimize(compiler, arguments.get("dynamic")), arguments.get("recompile_limit")
        for known in self._converters:
            if known.job.backend.compiler == backend.compiler and known.job.limit == limit:
                return known
        self._converters.append(CachingConverter(self._policy, backend, None, limit))
        return self._converters[-1]
