"""What one call of `GraphCache.compile`, or of torch.compile under an active cache, was asked to do."""

import dataclasses
import logging

from graphpickle.cache.compile.torch_private.backends import Backend, require_caching
from graphpickle.cache.keys import Uncacheable
from graphpickle.cache.keys.environment import described_settings, environment
from graphpickle.cache.keys.probes import Prober
from graphpickle.cache.keys.torch_private import patches
from graphpickle.cache.policy import Policy


@dataclasses.dataclass
class Job:
    policy: Policy
    backend: Backend
    label: str | None = None
    """The name of the model. Without one, each frame goes by its own."""
    variant_limit: int | None = None
    splits_for_ddp: bool = False

    def give_surroundings(self, prober: Prober) -> None:
        require_caching()
        describe = prober.describe
        with prober.giving("the surroundings") as parts:
            parts |= environment(describe, compiled=True) | described_settings(self.backend.arguments(), describe)
            if self.backend.name != "eager":
                parts["what is registered with the compiler"] = describe(patches.compiler_registrations(set()))

    def say_once(self, label: str, message: str, level: int = logging.WARNING) -> None:
        self.policy.say_once(level, f"{label} {message}")


def brief(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return first_line if isinstance(error, Uncacheable) else f"{type(error).__name__}: {first_line}"
