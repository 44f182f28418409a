"""`GraphCache.activate`: torch.compile itself goes through the cache.

`graphpickle run` activates it in the middle of torch's own imports, so the rest of the cache is imported on first use.
"""

import functools
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

from graphpickle.cache.compile.torch_private import diverting
from graphpickle.cache.policy import Policy

if TYPE_CHECKING:
    from graphpickle.cache.compile.frames import FrameCache


class Activation:
    """Active from its creation until `close()`, or the end of its `with` block. The latest one that is active counts.

    What was compiled meanwhile goes on using the cache.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._caches: list[tuple[object, int | None, FrameCache]] = []
        self._diversion = diverting.Diversion(self._frame_cache, functools.partial(policy.forgo, "a compiled function"))
        diverting.start(self._diversion)

    def close(self) -> None:
        diverting.stop(self._diversion)

    def report_to(self, listener: Callable[[int, int, float], None]) -> None:
        """Tell `listener` of each addition to the cache's hits, misses and seconds saved."""
        self._policy.tally.listeners.append(listener)

    def __enter__(self) -> "Activation":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _frame_cache(self, compiler: object, limit: int | None) -> "FrameCache":
        """Equal arguments get the same one, so that repeated blocks share their variants as they do in torch."""
        from graphpickle.cache.compile.frames import FrameCache
        from graphpickle.cache.compile.job import Job
        from graphpickle.cache.compile.torch_private.backends import Backend

        for known, known_limit, frames in self._caches:
            if known == compiler and known_limit == limit:
                return frames
        frames = FrameCache(Job(self._policy, Backend(compiler), variant_limit=limit, splits_for_ddp=True))
        self._caches.append((compiler, limit, frames))
        return frames
