"""What one call of `GraphCache.compile` was asked to do."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from graphpickle.cache.compile.torch_private.backends import Backend
from graphpickle.cache.keys.describe import Describer
from graphpickle.cache.keys.environment import environment, identify, setting_text
from graphpickle.cache.keys.torch_private.values import Uncacheable
from graphpickle.cache.keys.variants import Variants
from graphpickle.cache.stores.store import Store
from graphpickle.cache.tally import Tally

log = logging.getLogger("graphpickle.cache")


class Job:
    def __init__(self, store: Store, tally: Tally, model: Any, options: Mapping[str, Any]) -> None:
        self.store, self.tally, self.options = store, tally, options
        self.label, self.family = identify(model)
        self.dynamic = options.get("dynamic")
        self.backend = Backend(options.get("backend"), options.get("mode"), options.get("options"), self.dynamic)
        self._said: set[str] = set()

    def variants(self, family: str, describe: Describer, given: Mapping[str, str]) -> Variants:
        mode = self.options.get("mode") or "default"
        arguments = {"backend": self.backend.choice, "mode": mode, "dynamic": self.dynamic}
        arguments |= {f"options[{name!r}]": value for name, value in (self.options.get("options") or {}).items()}
        described = {f"argument {name}": setting_text(value, describe) for name, value in arguments.items()}
        parts = {**environment(describe, compiled=True), **described, **given}
        return Variants(self.store, "compiled", self.label, family, parts)

    def say_once(self, level: int, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, "%s %s", self.label, message)

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Failing to store a result is no reason to lose it."""
        try:
            yield
        except Exception as error:
            self.say_once(logging.WARNING, f"is compiled but not cached: {brief(error)}")


def brief(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return first_line if isinstance(error, Uncacheable) else f"{type(error).__name__}: {first_line}"
