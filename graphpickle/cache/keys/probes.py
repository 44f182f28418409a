"""Observing what a probe names, in the process that traces and in any that looks the trace up.

A subject may have a second part after " | ", which is left out of explanations. Recipes of exports may come from a
stranger, so nothing here evaluates text, and only an authentic recipe may import.
"""

import builtins
import importlib
import inspect
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from graphpickle.cache.keys import memos, objects, questions
from graphpickle.cache.keys.describe import Describer, Reach, is_immutable
from graphpickle.cache.keys.indexes import GIVEN, Parts, Probe
from graphpickle.cache.keys.origins import digest, is_foreign_function, is_toolchain, is_users
from graphpickle.cache.keys.torch_private import operators, state, values
from graphpickle.cache.keys.words import Words, shown

PREPARATION = "preparation"
"""The kind of a probe that does what tracing would have done to the program's objects before it read them."""

_ABSENT = object()


class Prober:
    """Remembers what it has observed, so one prober serves one moment."""

    def __init__(self, describe: Describer) -> None:
        self.describe = describe
        self.given: Parts = {}
        self.reaches: dict[Probe, Reach] = {}
        self.may_import = False
        self.kinds: dict[str, Callable[[str], str]] = {
            "words": self._words,
            "environment variable": lambda name: describe(os.environ.get(name)),
            "the whole environment": lambda _: describe(sorted(os.environ.items())),
            "environment variables": self._environment_variables,
            "imported modules": self._imported_modules,
            "import of": self._import_of,
            "global": self._global,
            "every global of": lambda name: describe(self.module(name)),
            "members of": self._members_of,
            "source file of": lambda name: _file_digest(str(self.module(name).__file__)),
            "version of": lambda name: str(vars(self.module(name)).get("__version__")),
            "file": _file_digest,
            "answer to": lambda question: questions.answer(question, describe, self.may_import),
            "remembered answers of": self._remembered_answers,
            "operator": lambda name: describe(operators.definition(name)),
            "custom operators": self._custom_operators,
            "device": state.device_model,
            "rank": lambda _: str(torch.distributed.get_rank()),
            "number of threads": lambda _: str(torch.get_num_threads()),
            "contents of": self._contents_of,
            "tensors that share memory": self._sharing,
            "objects that are one": self._sameness,
            "operators in": self._operators_in,
            "logger": lambda name: repr(content_of(logging.getLogger(name))),
        }
        self._observed: Parts = {}
        self._word_lists: dict[str, Words] = {}

    def __call__(self, probe: Probe) -> str:
        if probe not in self._observed:
            with self.describe.collecting() as reach:
                self._observed[probe] = self.kinds[probe[0]](probe[1])
            if reach:
                self.reaches[probe] = reach
        return self._observed[probe]

    @contextmanager
    def giving(self, title: str) -> Iterator[dict[str, str]]:
        """Put parts that are known before the trace into the dict. `title` names the reach of their descriptions."""
        parts: dict[str, str] = {}
        with self.describe.collecting() as self.reaches[GIVEN, title]:
            yield parts
        self.given |= {(GIVEN, name): text for name, text in parts.items()}

    def left_out(self, probe: Probe) -> list[Any]:
        """What the descriptions of a probe, or of the given parts of a title, met and did not describe in full."""
        return self.reach_of(probe).left_out

    def reach_of(self, probe: Probe) -> Reach:
        if probe[0] != GIVEN:
            self(probe)
        return self.reaches.get(probe) or Reach()

    def subjects(self, kind: str) -> list[str]:
        """Those that have been observed."""
        return [subject for observed_kind, subject in self._observed if observed_kind == kind]

    def words(self, subject: str) -> Words:
        """Those that the end of a subject names. Their probe comes earlier in a recipe."""
        return self._word_lists[subject.rpartition(" | ")[2]]

    def module(self, name: str) -> ModuleType:
        if name not in sys.modules and self.may_import:
            importlib.import_module(name)
        return sys.modules[name]

    def _words(self, subject: str) -> str:
        title, _, hashes = subject.partition(" | ")
        self._word_lists[title] = Words(hashes)
        return ""

    def _environment_variables(self, subject: str) -> str:
        names = self.words(subject).among(os.environ)
        return " ".join(f"{shown(name)}={self.describe(os.environ[name])}" for name in names) or "none"

    def _imported_modules(self, subject: str) -> str:
        return " ".join(name for name in self.words(subject).among(list(sys.modules)) if not is_toolchain(name))

    def _import_of(self, name: str) -> str:
        if sys.modules.get(name) is None and not self.may_import:
            return "not imported"
        try:
            importlib.import_module(name)
        except Exception as error:
            return type(error).__name__
        return "possible"

    def _global(self, subject: str) -> str:
        module_name, _, name = subject.partition(":")
        module = self.module(module_name)
        if is_toolchain(module_name):
            return self._toolchain_member(module, name, is_named=True)
        value = vars(module).get(name, _ABSENT)
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return f"module {value.__name__}"  # What is read from it has probes of its own.
        if value is not _ABSENT:
            return self.describe(value)
        builtin = vars(builtins).get(name, len)
        is_planted = not callable(builtin) or is_foreign_function(builtin)
        fallbacks = [builtin if is_planted else None, vars(module).get("__getattr__"), type(module)]
        return f"undefined {self.describe(fallbacks)}"

    def _toolchain_member(self, module: ModuleType, name: str, is_named: bool = False) -> str:
        """The versions settle functions, classes and submodules, some of which appear only when they are first used."""
        is_computed = type(module) is not ModuleType and not values.is_operator_namespace(module)
        value = getattr(module, name, None) if is_computed else vars(module).get(name)
        if isinstance(value, ModuleType):
            is_settled = is_toolchain(value.__name__) and vars(value).get("__spec__") is not None
            return "None" if is_settled or values.is_operator_namespace(value) else f"module {value.__name__}"
        # A table may be one of the tracer's own, so it counts only where the user's code asks for just that one.
        is_plain = is_immutable(value) or value is sys.argv or (is_named and type(value) in (list, dict, set))
        is_foreign = is_foreign_function(value) or not is_toolchain(type(value).__module__)
        return self.describe(value) if is_plain or is_foreign else "None"

    def _members_of(self, subject: str) -> str:
        """The plain values of an installed module that a trace held as a value, and whatever else it had a word for."""
        name, words = subject.partition(" | ")[0], self.words(subject)
        module = self.module(name)
        if is_toolchain(name):
            members = {member: self._toolchain_member(module, member) for member in words.among(dir(module))}
            return digest(repr({member: text for member, text in members.items() if text != "None"}))
        members = objects.module_members(module)
        counted = {key: value for key, value in members.items() if key in words or is_immutable(value)}
        return self.describe({key: value for key, value in counted.items() if not loads_lazily(module, value)})

    def _remembered_answers(self, subject: str) -> str:
        """For each call that the trace may have made. One that it worked out itself need not be remembered."""
        place, _, calls = subject.partition(" | ")
        self.module(place.partition(":")[0])
        answers = described_answers(memos.at(place), self.describe)
        return digest(repr([answers.get(call, worked_out) for call, worked_out in json.loads(calls)]))

    def _custom_operators(self, subject: str) -> str:
        words = self.words(subject)
        names = (name.replace("::", ".").split(".") for name in operators.custom_names())
        return " ".join(sorted(".".join(parts) for parts in names if parts[0] in words and parts[1] in words)) or "none"

    def _contents_of(self, subject: str) -> str:
        kind, holder, positions = json.loads(subject.partition(" | ")[2])
        left_out = self.left_out((kind, holder))
        return digest(repr([content_of(left_out[position]) for position in positions]))

    def _sharing(self, subject: str) -> str:
        holders = json.loads(subject.partition(" | ")[2])
        tensors = [item for holder in holders for item in self.left_out(tuple(holder)) if torch.is_tensor(item)]
        return digest(repr((values.first_of_each(*tensors), values.shared_memory(*tensors))))

    def _sameness(self, subject: str) -> str:
        reaches = [self.reach_of(tuple(holder)) for holder in json.loads(subject.partition(" | ")[2])]
        return digest(repr(values.first_of_each(*(item for reach in reaches for item in reach.objects))))

    def _operators_in(self, namespace: str) -> str:
        names = [name for name in operators.custom_names() if not namespace or name.startswith(f"{namespace}::")]
        return self.describe(sorted(names))


def content_of(item: object) -> object:
    if isinstance(item, torch.Tensor):
        return values.tensor_content(item)
    if isinstance(item, logging.Logger):
        return item.level, item.getEffectiveLevel(), item.disabled, item.manager.disable
    return item


def described_answers(function: object, describe: Describer) -> Mapping[str, str]:
    answers = {}
    for arguments, answer in memos.remembered(function):
        with describe.collecting() as reach:
            call, text = describe(arguments), describe(answer)
        contents = [content_of(item) for item in reach.left_out if not isinstance(item, logging.Logger)]
        answers[digest(call)] = digest(repr((text, contents)))
    return answers


def loads_lazily(module: ModuleType, value: object) -> bool:
    """Whether a member may be there only because something has used it: a submodule, or a library's own definition."""
    package = module.__name__.partition(".")[0]
    if isinstance(value, ModuleType):
        return value.__name__.startswith(f"{module.__name__}.")
    is_definition = inspect.isclass(value) or inspect.isroutine(value)
    return is_definition and not is_users(module) and str(value.__module__).partition(".")[0] == package


def _file_digest(path: str) -> str:
    return f"#{digest(Path(path).read_bytes())}" if os.path.isfile(path) else "absent"
