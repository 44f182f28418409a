"""`GraphCache.activate`: torch.compile itself goes through the cache."""

import functools
from types import TracebackType

from graphpickle.cache.compile.frames import FrameCache
from graphpickle.cache.compile.job import Job
from graphpickle.cache.compile.torch_private import diverting
from graphpickle.cache.compile.torch_private.backends import Backend
from graphpickle.cache.policy import Policy


class Activation:
    """Active from its creation until `close()`, or the end of its `with` block. The latest one that is active counts.

    What was compiled meanwhile goes on using the cache.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._caches: list[tuple[Backend, int | None, FrameCache]] = []
        self._diversion = diverting.Diversion(self._frame_cache, functools.partial(policy.forgo, "a compiled function"))
        diverting.start(self._diversion)

    def close(self) -> None:
        diverting.stop(self._diversion)

    def __enter__(self) -> "Activation":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _frame_cache(self, backend: Backend, limit: int | None) -> FrameCache:
        """Equal arguments get the same one, so that repeated blocks share their variants as they do in torch."""
        for known, known_limit, frames in self._caches:
            if known.compiler == backend.compiler and known_limit == limit:
                return frames
        frames = FrameCache(Job(self._policy, backend, variant_limit=limit, splits_for_ddp=True))
        self._caches.append((backend, limit, frames))
        return frames
