"""Observes dependencies, in the process that traces and in any that looks the trace up."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from graphpickle._compiler import Bypass
from graphpickle._compiler.dependency import Dependency, Reach
from graphpickle._compiler.words import Words
from graphpickle.cache.keys.describe import Describer

if TYPE_CHECKING:
    from graphpickle._compiler.dynamo.sources import Sources


@dataclasses.dataclass(frozen=True)
class Given(Dependency):
    """A group of settings that are known before the trace. It stands for their descriptions' reach."""

    name: str


class Observer:
    """It remembers what it has observed, so one observer serves one moment."""

    def __init__(
        self, sources: "Sources | None" = None, names: Mapping[int, str] | None = None, *, in_classes_only: bool = False
    ) -> None:
        """`names` and `in_classes_only` are those of Describer."""
        self.words, self.is_by_name, self.may_import = Words(), False, False
        self.given: dict[str, str] = {}
        self.describe = Describer(names, in_classes_only=in_classes_only)
        self.reaches: dict[Dependency, Reach] = {}
        self._sources = sources
        self._observed: dict[Dependency, str] = {}
        self._others: dict[tuple[Words, bool], Observer] = {}

    @property
    def sources(self) -> "Sources":
        if self._sources is None:  # The manifests of exports may come from a stranger.
            raise Bypass("this manifest is not for a frame")
        return self._sources

    def __call__(self, dependency: Dependency) -> str:
        text = self._observed.get(dependency)
        if text is None:
            with self.describe.collecting() as reach:
                text = self._observed[dependency] = dependency.observe(self)
            if reach:
                self.reaches[dependency] = reach
        return text

    def reach_of(self, dependency: Dependency) -> Reach:
        if not isinstance(dependency, Given):
            self(dependency)
        return self.reaches.get(dependency) or Reach()

    @contextlib.contextmanager
    def giving(self, name: str) -> Iterator[dict[str, str]]:
        """Put settings that are known before the trace into the dict, as the group `name`."""
        with self.describe.collecting() as self.reaches[Given(name)]:
            yield self.given

    def for_words(self, words: Words, is_by_name: bool) -> "Observer":
        """An observer of the same moment, for the manifests that have these words."""
        if (words, is_by_name) not in self._others:
            other = self._others[words, is_by_name] = self.renewed()
            other.words, other.is_by_name = words, is_by_name
            other.describe = self.describe.renewed(members_named_by=words) if is_by_name else self.describe
        return self._others[words, is_by_name]

    def renewed(self) -> "Observer":
        """An observer with the same given settings, which has observed nothing yet."""
        other = Observer(self._sources)
        other.words, other.is_by_name, other.may_import = self.words, self.is_by_name, self.may_import
        other.given, other.describe = self.given, self.describe.renewed(self.words if self.is_by_name else None)
        other.reaches = {group: reach for group, reach in self.reaches.items() if isinstance(group, Given)}
        return other

    def forget(self) -> None:
        """Call this when the program's objects have changed, or must no longer be kept alive."""
        for observer in (self, *self._others.values()):
            observer._observed.clear()
            observer.describe.forget()
            observer.reaches = {group: reach for group, reach in observer.reaches.items() if isinstance(group, Given)}
        if self._sources is not None:
            self._sources.forget()
