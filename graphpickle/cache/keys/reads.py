"""Collects the probes that one trace needs: for the code that ran or was inlined, and for all that it could reach."""

import json
import logging
import os
import sys
from collections.abc import Collection
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

from graphpickle.cache.keys import Uncacheable, memos, words
from graphpickle.cache.keys.describe import CHECKPOINT_NAMES, Describer, Reach
from graphpickle.cache.keys.indexes import GIVEN, Parts, Probe
from graphpickle.cache.keys.mentions import Mention, mentions, strings_in
from graphpickle.cache.keys.origins import (
    code_digest,
    digest,
    is_installed,
    is_toolchain,
    is_users,
    nested_codes,
    registered_name,
)
from graphpickle.cache.keys.probes import Prober, described_answers
from graphpickle.cache.keys.torch_private import operators, ranks, state, tracers, values

MADE_FAKE = "weights and inputs"
"""The title of the given tensors that the tracer replaces by fakes, so that their elements never count."""

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_ABOUT_OTHER_PROBES = ("objects that are one", "tensors that share memory", "contents of")
_READS_OWN_GLOBALS = frozenset({"globals", "eval", "exec"})
_READS_ANY_GLOBALS = frozenset({"__globals__", "f_globals", "getmodule", "__import__"})
_READS_LOG_LEVEL = frozenset({"isEnabledFor", "getEffectiveLevel", "level", "disabled"})


class Reads:
    """A global is described when the first function that names it starts, before the trace can change it."""

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.observed: Parts = {}
        self.executed: dict[CodeType, str | None] = {}
        """Code outside the toolchain that ran, with the name of its module."""
        self.inlined: dict[CodeType, str | None] = {}
        """Code outside the toolchain that Dynamo interpreted, and whose reads it guards."""
        self.abandoned: dict[CodeType, str | None] = {}
        """Code that Dynamo entered before it started again. It decided only where the graph breaks."""
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.operators: set[str] = set()
        self.reads_elements = False
        """Whether the trace may have read the elements of a real tensor."""
        self.loggers: set[str] = set()
        """Those that the code looked up by name."""
        self.holds_group = False
        """Whether inlined code has a process group or a mesh at hand."""
        self._run: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self._problem: str | None = None
        self._afterwards: dict[Probe, None] = {}
        self._unimported: list[tuple[Mention, CodeType]] = []
        self._imports: set[str] = set()
        self._sees_imports = self._includes_run_code = False
        self._remembered: dict[str, dict[str, str]] = {}
        for reach in list(prober.reaches.values()):
            self._note_memos(reach)

    def add(self, probe: Probe) -> None:
        if probe not in self.observed:
            self.observed[probe] = self.prober(probe)
            if probe in self.prober.reaches:
                self._note_memos(self.prober.reaches[probe])

    def add_afterwards(self, probe: Probe) -> None:
        """For what the tracers themselves change while they work."""
        self._afterwards[probe] = None

    def refuse(self, problem: str) -> None:
        self._problem = self._problem or problem

    def runs(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Note code whose reads nothing guards."""
        self._run[id(code), id(namespace)] = (code, namespace)
        module = self.executed[code] = registered_name(namespace)
        found = self._note_words(code, namespace)
        if module and not _READS_OWN_GLOBALS.isdisjoint(code.co_names):
            self.passes_on(sys.modules[module])
        if not _READS_ANY_GLOBALS.isdisjoint(code.co_names):
            self._reads_any_module(code)
        for mention in found:
            if mention.module is not None:
                self._unimported.append((mention, code))
            elif module:
                self._follow(sys.modules[module], mention, code)
        self.after_import()

    def has_run(self, frame: FrameType | None) -> bool:
        """By identity, since equal code in another module reads other globals."""
        return frame is not None and (id(frame.f_code), id(frame.f_globals)) in self._run

    def interprets_unguarded(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if (id(code), id(namespace)) not in self._run and not is_toolchain(namespace.get("__name__")):
            self.inlines(code, namespace)
            self.runs(code, namespace)

    def inlines(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if is_toolchain(namespace.get("__name__")) or code.co_filename.startswith(_PACKAGE):
            self.names.update(code.co_names)
        else:
            module = self.inlined[code] = registered_name(namespace)
            for mention in self._note_words(code, namespace):
                # Dynamo does not guard against a new global that hides a builtin.
                if module and mention.module is None and mention.names[0] not in namespace:
                    self.add(("global", f"{module}:{mention.names[0]}"))

    def after_import(self) -> None:
        waiting, self._unimported = self._unimported, []
        for mention, code in waiting:
            module = sys.modules.get(str(mention.module))
            if module is None or _awaits_submodule(module, mention):
                self._unimported.append((mention, code))
            else:
                self._follow(module, mention, code)

    def imports(self, name: str) -> None:
        self._imports.add(name)

    def passes_on(self, module: ModuleType) -> None:
        """The trace holds a module as a value, so it may read anything in it."""
        if values.is_operator_namespace(module):
            self.add_afterwards(("operators in", vars(module).get("name", "")))
        elif name := registered_name(vars(module)):
            self.add(("every global of", name))

    def calls(self, graph: torch.fx.GraphModule) -> None:
        """Note the operators and the devices of a graph."""
        for node in values.graph_nodes(graph):
            if name := values.operator_name(node.target):
                self.operators.add(name.partition(".")[0])
            value = node.meta.get("example_value", node.meta.get("val"))
            for item in value if isinstance(value, tuple | list) else [value]:
                if isinstance(item, torch.Tensor) and item.device.type not in ("cpu", "meta"):
                    self.add(("device", str(item.device)))

    def include(self, parts: Parts) -> None:
        """Take over what another trace within this one depends on, such as the backend's."""
        for probe, text in parts.items():
            if probe[0] in _ABOUT_OTHER_PROBES:  # Those are worked out again, over all the probes.
                self._includes_run_code = True
            else:
                self.add(probe)
                self.observed[probe] = text

    def _has_run_code(self) -> bool:
        return bool(self.executed) or self._includes_run_code

    def word_list(self, *, strings_only: bool = False) -> str:
        """Add the probe that holds the words of the trace, and return the end of a subject that refers to it."""
        hashes = words.packed(self.strings if strings_only else self.strings | self.names | {"__getattr__"})
        title = digest(hashes)[:8]
        self.add(("words", f"{title} | {hashes}"))
        return f" | {title}"

    def reach(self) -> Reach:
        total = Reach()
        for probe in self.holders():
            total.include(self.prober.reaches[probe])
        return total

    def finish(self, constants: Collection[torch.Tensor] = ()) -> Parts:
        """Call this last, after the trace. `constants` are those of an exported program."""
        if self._problem:
            raise Uncacheable(self._problem)
        for mention, code in self._unimported:
            if module := sys.modules.get(str(mention.module)):
                self._follow(module, mention, code)
        self._add_absences()
        for probe in self._afterwards:
            self.add(probe)
        self._add_reached()
        self._pin_code()
        self._add_contents(constants)
        # Importing may define operators and fill in modules, so a look-up does it first.
        return dict(sorted(self.observed.items(), key=lambda item: item[0][0] != "import of"))

    def _note_words(self, code: CodeType, namespace: dict[str, Any]) -> tuple[Mention, ...]:
        found, imported = mentions(code, namespace.get("__package__"))
        self.names.update(code.co_names)
        self.strings.update(strings_in(code.co_consts))
        self._imports.update(name for name in imported if name in sys.modules)
        return found

    def _follow(self, module: ModuleType, mention: Mention, code: CodeType) -> None:
        """Add a probe for each step of a mention that leads out of a module."""
        for position, name in enumerate(mention.names):
            owner = registered_name(vars(module))
            if values.is_operator_namespace(module):
                if len(mention.names) == position + 1:  # The namespace is passed on.
                    self.add_afterwards(("operators in", name))
                return
            if owner is None:
                return  # What led to it has described all of it.
            if name in ("__dict__", "__getattribute__"):
                break
            place, value = f"{owner}:{name}", vars(module).get(name)
            if value is sys.modules:
                self._sees_imports = True
                if mention.constant is None:
                    self._reads_any_module(code)
                elif found := sys.modules.get(str(mention.constant)):
                    self.passes_on(found)
                return
            if is_toolchain(owner):
                self.add_afterwards(("global", place))
            else:
                self.add(("global", place))
            if not isinstance(value, ModuleType):
                return
            module = value
        self.passes_on(module)

    def _reads_any_module(self, code: CodeType) -> None:
        """An installed library that does this is looking for its own modules."""
        if not is_installed(code.co_filename):
            for module in list(sys.modules.values()):
                if isinstance(module, ModuleType) and is_users(module):
                    self.passes_on(module)

    def _note_memos(self, reach: Reach) -> None:
        for place in reach.memoized - self._remembered.keys():
            self._remembered[place] = dict(described_answers(memos.at(place), self.prober.describe))

    def _add_absences(self) -> None:
        for name in sorted(self._imports):
            if not is_toolchain(name) and name != "__main__":
                self.observed["import of", name] = "possible" if sys.modules.get(name) else self._failed_import(name)
        for name in sorted(self.loggers) if not _READS_LOG_LEVEL.isdisjoint(self.names) else ():
            self.add(("logger", name))
        if self._sees_imports:
            self.add(("imported modules", self.word_list(strings_only=True)))
        if self.inlined or "ops" in self.names:
            self.add(("custom operators", self.word_list()))
        if self.inlined:  # Dynamo folds or inlines the calls that would show a read.
            self.add(("environment variables", self.word_list(strings_only=True)))
        asking = ranks.QUERIES | ranks.GROUP_MEMBERS if self.holds_group or self.executed else ranks.QUERIES
        if state.is_distributed() and not asking.isdisjoint(self.names):
            self.add(("rank", ""))

    def _failed_import(self, name: str) -> str:
        self.prober.may_import = True
        return self.prober(("import of", name))

    def _add_reached(self) -> None:
        """What descriptions only named. Describing that may name more."""
        count = None
        while count != len(self.observed):
            count, reach = len(self.observed), self.reach()
            for name in sorted(filter(operators.is_custom, reach.operators | self.operators)):
                self.add(("operator", name))
            for name in sorted(reach.namespaces) if self._has_run_code() else ():
                self.add(("operators in", name))
            for name in reach.libraries if self._has_run_code() else ():
                self.add(("members of", name + self.word_list()))
        for place in sorted(reach.memoized) if self._has_run_code() else ():
            self._add_answers(place)

    def _add_answers(self, place: str) -> None:
        before = self._remembered[place]
        # Describers remember, and the one that has seen the earlier answers has not seen what the trace did to them.
        worked_out = described_answers(memos.at(place), Describer()).items()
        calls = sorted({**{call: text for call, text in worked_out}, **dict.fromkeys(before)}.items())
        if calls:
            texts = [before.get(call, text) for call, text in calls]
            self.observed["remembered answers of", f"{place} | {json.dumps(calls)}"] = digest(repr(texts))

    def _pin_code(self) -> None:
        """Pin by its source file any code that no description covers."""
        traced = {**self.inlined, **self.executed}
        covered = self.reach().codes.union(*(nested_codes(code)[1:] for code in {**self.abandoned, **traced}))
        for code, module in {**self.abandoned, **traced}.items():
            if module and is_installed(code.co_filename) and module.partition(".")[0] in sys.modules:
                self.add(("version of", module.partition(".")[0]))
            if code in covered or (module != "__main__" and not os.path.isfile(code.co_filename)):
                continue  # Code without a file was generated by exec, from code that is covered in its own right.
            if module and (is_installed(code.co_filename) or _file_defines(module, code, code in traced)):
                self.add(("source file of", module))
            elif code in traced:
                raise Uncacheable(
                    f"a later process could not check that {code.co_name} in {code.co_filename} is unchanged"
                )

    def _add_contents(self, constants: Collection[torch.Tensor]) -> None:
        """Key the content that descriptions left out, wherever the trace may have used it."""
        at_hand = self.names | self.strings
        bound = set(map(_memory_of, constants))
        # A constant that the trace made, as `torch.tensor([...])` does, may hold elements that C++ has read.
        made = bound.difference(_memory_of(item) for item in self.reach().left_out if isinstance(item, torch.Tensor))
        reads_elements = self.reads_elements or bool(made) or tracers.suspends_tracing(self.names)

        def counts(item: object) -> bool:
            if isinstance(item, torch.Tensor):
                return self._has_run_code() and (reads_elements or _memory_of(item) not in bound)
            return not at_hand.isdisjoint(_READS_LOG_LEVEL if isinstance(item, logging.Logger) else CHECKPOINT_NAMES)

        holders = []
        for holder in self.holders():
            left_out = self.prober.left_out(holder)
            positions = [position for position, item in enumerate(left_out) if counts(item)]
            if positions and holder != (GIVEN, MADE_FAKE):
                self.add(("contents of", f"{holder[1].partition(' | ')[0]} | {json.dumps([*holder, positions])}"))
            if any(map(torch.is_tensor, left_out)):
                holders.append(holder)
        if self._has_run_code():
            with_objects = [holder for holder in self.holders() if self.prober.reaches[holder].objects]
            self.add(("objects that are one", f" | {json.dumps(with_objects)}"))
        if holders and self._has_run_code():
            self.add(("tensors that share memory", f" | {json.dumps(holders)}"))

    def holders(self) -> list[Probe]:
        """The probes and the given parts whose descriptions have a reach."""
        return [probe for probe in self.prober.reaches if probe[0] == GIVEN or probe in self.observed]


def _memory_of(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage())


def _awaits_submodule(module: ModuleType, mention: Mention) -> bool:
    """Whether an import that has not run yet could still add a step of the mention to a package."""
    for name in mention.names:
        if name not in vars(module):
            return "__path__" in vars(module)
        module = vars(module)[name]
        if not isinstance(module, ModuleType):
            break
    return False


def _file_defines(module: str, code: CodeType, whole: bool) -> bool:
    """Whether the file still holds the code. With `whole`, it must have no closure, which a file cannot pin."""
    try:
        compiled = compile(Path(str(sys.modules[module].__file__)).read_bytes(), module, "exec", dont_inherit=True)
    except (AttributeError, OSError, SyntaxError, ValueError):
        return False
    is_closed = not whole or set(code.co_freevars) <= {"__class__"}
    return is_closed and code_digest(code) in map(code_digest, nested_codes(compiled))
