"""Whether a cache's compiled entries fit this machine, as far as can be told without running the program."""

from collections.abc import Iterator
from typing import NamedTuple

from graphpickle.cache.compile.artifacts import KIND
from graphpickle.cache.compile.loading import LABEL_PREFIX
from graphpickle.cache.keys import manifests
from graphpickle.cache.keys.dependencies import Version, installed_version
from graphpickle.cache.keys.entries import readable_manifests
from graphpickle.cache.keys.environment import installation
from graphpickle.cache.keys.manifests import Manifest
from graphpickle.cache.keys.observer import Observer
from graphpickle.cache.stores.store import Store


class Fit(NamedTuple):
    label: str
    """The model, the shapes of its inputs, and the machine that built it."""
    problems: list[str]
    """Empty if at least one of its variants fits. Otherwise those of the nearest."""


def check(store: Store, local_only: bool) -> list[Fit]:
    """One item for each compiled function or model."""
    kind, observer = f"{KIND} index", Observer()
    indexes = {entry.name: entry.key for entry in store.entries(local_only) if entry.kind == kind and not entry.expired}
    fits = []
    for name, label in indexes.items():
        if not label.startswith(LABEL_PREFIX):
            copies = list(store.copies(name, kind))
            found = [
                list(_problems(manifest, observer)) for copy in copies for manifest in readable_manifests(copy.body)
            ]
            unreadable = (
                "another version of graphpickle wrote it" if copies else "it is not signed with this cache's secret"
            )
            fits.append(Fit(label, min(found, key=len, default=[unreadable])))
    return sorted(fits)


def _problems(manifest: Manifest, observer: Observer) -> Iterator[str]:
    if manifest.bypass:
        yield f"it cannot be cached: {manifest.bypass}"
        return
    settings = manifests.unpack(manifest.settings)
    for name, text in installation().items():
        if settings.get(name) != text:
            yield f"{name}: was {settings.get(name)}, is {text}"
    for dependency, before in zip(manifest.first.dependencies(), manifest.first.seen, strict=True):
        if (dependency.is_about_machine and before != (now := observer(dependency))) or (
            isinstance(dependency, Version)
            and (now := installed_version(dependency.module))
            and now not in before.split()
        ):
            yield f"{dependency.explain()}: was {before}, is {now}"
