"""From the log of a trace to its dependencies. This is the one list of what a key covers beyond `environment.py`."""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

import torch

from graphpickle._compiler import Bypass
from graphpickle._compiler import trace_log as events
from graphpickle._compiler.dependency import Dependency, NativeCode, Reach, SetOrder
from graphpickle._compiler.introspect import operators, ranks, state, tracers, values
from graphpickle._compiler.introspect.origins import (
    OWN_FOLDER,
    code_digest,
    is_generated,
    is_installed,
    is_toolchain,
    is_toolchain_scope,
    is_users,
    nested_codes,
    package_of,
    portable_name,
    registered_name,
)
from graphpickle._compiler.words import Words
from graphpickle.cache.keys import dependencies as on
from graphpickle.cache.keys import manifests, native, process_values
from graphpickle.cache.keys.describe import CHECKPOINT_NAMES, CheckpointName
from graphpickle.cache.keys.manifests import Observations
from graphpickle.cache.keys.mentions import mentions, strings_in
from graphpickle.cache.keys.observer import Given, Observer

MADE_FAKE = Given("weights and inputs")
"""The tensors that export replaces by fakes, so that their elements never count."""

_READS_LOG_LEVEL = frozenset({"isEnabledFor", "getEffectiveLevel", "level", "disabled"})
_READS_DOCSTRINGS = frozenset({"__doc__", "getdoc"})
_COMPUTES_NAMES = frozenset({"getattr", "vars", "__dict__", "attrgetter", "globals", "__getattribute__"})
_COMPUTES_NAMES |= {"astuple", "asdict", "getmembers", "_asdict"}
_READS_DEVICE_INDEX = frozenset({"get_device", "current_device", "current_device_index", "set_device"})
_HOLDS_DEVICE = ("device", "cuda", "accelerator")
_DEVICE_WITH_INDEX = re.compile(r"[a-z]+:\d+")

Codes = dict[CodeType, str | None]
"""Code from outside the toolchain, with the name of its module if another process can find that."""


class Derived(NamedTuple):
    observations: Observations
    observer: Observer
    """It has the trace's words."""
    ran: set[CodeType]


class Trace:
    """A summary of a log."""

    def __init__(self, log: events.TraceLog) -> None:
        self.log = log
        self.ran: Codes = {}
        self.inlined: Codes = {}
        self.abandoned: Codes = {}
        self.names, self.constants, self.computed = {"__getattr__"}, set[str](), set[str]()
        self.imports = {event.name for event in log.of(events.Imported) if not event.by_dynamo}
        self.new_builtins: list[Dependency] = []
        seen: set[tuple[object, ...]] = set()
        for event in log:
            if isinstance(event, events.Restarted):
                self.abandoned |= self.inlined
                self.inlined, seen = {}, set()
            elif isinstance(event, events.Ran | events.Inlined):
                if (place := (type(event), id(event.code), id(event.scope))) not in seen:
                    seen.add(place)
                    self._add_code(event)
            elif isinstance(event, events.Named):
                self.names |= event.names
            elif isinstance(event, events.Computed):
                self.computed |= event.strings
        self.ran_code = bool(self.ran) or any(event.ran_code for event in log.of(events.Included))
        self.words = Words.of(self.names, self.constants, self.computed - self.constants)
        for event in log.of(events.Included):
            self.words |= event.words

    def has_any(self, words: Iterable[str]) -> bool:
        return any(word in self.words for word in words)

    def computes_names(self) -> bool:
        return any(not is_installed(code.co_filename) and _COMPUTES_NAMES & set(code.co_names) for code in self.ran)

    def uses_device_index(self) -> bool:
        has_literal = any(map(_DEVICE_WITH_INDEX.fullmatch, self.constants | self.computed))
        # What code that really ran does with a device cannot be seen.
        held = {name for code in self.ran for name in (*code.co_names, *code.co_varnames)}
        backends = [event.words for event in self.log.of(events.Included) if event.ran_code]
        has_device = any(word in held or any(word in words for words in backends) for word in _HOLDS_DEVICE)
        return has_device or has_literal or self.has_any(_READS_DEVICE_INDEX)

    def _add_code(self, event: events.Ran | events.Inlined) -> None:
        code, scope = event
        if is_generated(code):
            self.computed.update(code.co_names, code.co_freevars, strings_in(code.co_consts))
        else:
            self.names.update(code.co_names, code.co_freevars, [code.co_name])
        if is_toolchain_scope(scope) or code.co_filename.startswith(OWN_FOLDER):
            self.names.update(word for word in code.co_consts if isinstance(word, str) and word.isidentifier())
            return
        module = registered_name(scope)
        (self.ran if isinstance(event, events.Ran) else self.inlined)[code] = module
        found, imported = mentions(code, scope.get("__package__"))
        self.constants.update(() if is_generated(code) else strings_in(code.co_consts))
        self.imports.update(name for name in imported if name in sys.modules)
        for mention in found if module and isinstance(event, events.Inlined) else ():
            # Dynamo does not guard against a new global that hides a builtin.
            if mention.module is None and mention.names[0] not in scope:
                self.new_builtins.append(on.Global(portable_name(module), mention.names[0]))


def derive(
    trace: Trace,
    observer: Observer,
    constants: Collection[torch.Tensor] = (),
    *,
    by_name: bool = False,
    may_be_partial: bool = False,
) -> Derived:
    """What a trace depends on, with what each dependency observes.

    `observer` is the one that watched the trace. `constants` are those of an exported program. With `by_name`, the
    members of a class count only if the trace named them, unless code really ran.

    Raises Bypass if no key could cover the trace, unless the key `may_be_partial`.
    """
    if not may_be_partial:
        _refuse_what_no_key_covers(trace, observer)
    observer = observer.for_words(trace.words, True) if by_name and not trace.ran_code else observer
    observer.words, observer.may_import = trace.words, True
    found: Observations = {}

    def add(dependencies: Iterable[Dependency]) -> None:
        failures = (Bypass,) if may_be_partial else ()
        with contextlib.suppress(*failures):
            for dependency in dependencies:
                with contextlib.suppress(*failures):
                    found[dependency] = observer(dependency)

    def holders() -> list[Dependency]:
        return [holder for holder in observer.reaches if isinstance(holder, Given) or holder in found]

    def reach() -> Reach:
        return on.OnReaches(tuple(holders())).reach(observer)

    add(_imports(trace))
    add(_logged(trace))
    add(_absences(trace))
    count = None
    while count != len(found):  # Describing what a description only named may name more.
        count = len(found)
        add(_reached(trace, reach()))
    if not may_be_partial:
        # Whether or not the two were equal, they may be for another object with the same description.
        if trace.log.of(events.TookId) and native.has_address(reach().addresses):
            raise Bypass("the traced code may compare an id() with one that it was given, and these differ by process")
        _refuse_unseen_files(trace, reach())
    add(_remembered_answers(trace, reach()))
    add(_undescribed_code(trace, reach()))
    add(_packages(trace, reach()))
    add(_left_out(trace, observer, holders(), constants))
    return Derived(found, observer, set(trace.ran))


def graph_events(graph: torch.fx.GraphModule) -> Iterator[object]:
    """Log events for the operators, the devices and the strings of a graph."""
    for node in values.graph_nodes(graph):
        if name := values.operator_name(node.target):
            yield events.CalledOperator(name.partition(".")[0])
        value = node.meta.get("example_value", node.meta.get("val"))
        for item in value if isinstance(value, tuple | list) else [value]:
            if isinstance(item, torch.Tensor) and item.device.type not in ("cpu", "meta"):
                yield events.Needs(on.Device(state.device_name(item.device)))
        if node.op == "output":
            yield events.Computed(
                frozenset(strings_in(tuple(node.args[0] if isinstance(node.args[0], tuple | list) else ())))
            )


def _refuse_what_no_key_covers(trace: Trace, observer: Observer) -> None:
    for refusal in trace.log.of(events.Refused):
        raise Bypass(refusal.reason)
    for code in trace.ran:
        if code not in trace.inlined and (use := process_values.process_value_in(code)):
            raise Bypass(f"{code.co_name} in {os.path.basename(code.co_filename)} {use}, which differs by process")
    if any(" at 0x" in string for string in trace.computed):
        raise Bypass("the traced code formats the address of an object")
    # A hit runs none of the code, so it would not repeat a change that the code made.
    afterwards = observer.renewed()
    for dependency in dict.fromkeys(event.dependency for event in trace.log.of(events.Observed)):
        before = observer(dependency)
        if afterwards(dependency) != before and not on.is_loaded_on_use(dependency):
            raise Bypass(f"its trace changes the {manifests.explain(dependency, trace.words)}, which a hit would not")


def _refuse_unseen_files(trace: Trace, reach: Reach) -> None:
    """Which files native code reads cannot be seen, so a trace must not have run any that could."""
    modules = {event.module for event in trace.log.of(events.CalledNative)}
    for item in reach.left_out if trace.ran_code else ():
        if isinstance(item, NativeCode) and (not item.labels or trace.has_any(item.labels) or trace.computes_names()):
            modules.add(item.module)
    packages = {package_of(name) for name in modules if not is_toolchain(name) and not _only_computes(name)}
    files = [str(sys.modules[name].__file__) for package in packages for name in native.extensions_in(package)]
    called = {event.name for event in trace.log.of(events.CalledOperator)}
    for name in filter(operators.is_native_composite, filter(operators.is_custom, called)):
        files += map(native.loaded_files().__getitem__, native.libraries_naming(name))
    for file in filter(native.can_read_files, sorted(files)):
        raise Bypass(f"the traced code can run {os.path.basename(file)}, native code that may read files")


def _only_computes(module: str) -> bool:
    """pydantic's validators have the means to read files, as all code in Rust has, and never use them."""
    return package_of(module) == "pydantic_core" and not is_users(sys.modules.get("pydantic_core"))


def _imports(trace: Trace) -> Iterator[Dependency]:
    by_dynamo = {event.name for event in trace.log.of(events.Imported) if event.name in trace.words}
    for name in sorted(trace.imports | by_dynamo):
        if not is_toolchain(name) and portable_name(name) == name != "__main__":
            yield on.Import(name)
    for included in trace.log.of(events.Included):
        yield from (dependency for dependency in included.dependencies if isinstance(dependency, on.Import))


def _logged(trace: Trace) -> Iterator[Dependency]:
    for event in trace.log:
        match event:
            case events.Observed(dependency) | events.Needs(dependency):
                yield dependency
            case events.Included(dependencies):  # Those about other dependencies are worked out again, over all.
                yield from (dependency for dependency in dependencies if not isinstance(dependency, on.OnReaches))
            case events.Searched(source):
                yield on.NamesIn(source)
            case events.Listed(source):
                yield on.AllNamesIn(source)
            case events.HeldLibrary(name):
                yield on.LibraryMembers(name)
            case events.HeldModule(module) if values.is_operator_namespace(module):
                yield on.OperatorsIn(vars(module).get("name", ""))
            case events.HeldModule(module) if registered_name(vars(module)):
                yield on.AllGlobals(portable_name(module.__name__))
            case events.GotLogger(name) if trace.has_any(_READS_LOG_LEVEL):
                yield on.LoggerLevel(name)
            case events.ReadImports():
                yield on.ImportedModules()
            case events.IteratedSet():
                yield on.HashSeed()


def _absences(trace: Trace) -> Iterator[Dependency]:
    """What the trace may have looked for, or read by a route that no event shows."""
    yield from trace.new_builtins
    if trace.inlined or "ops" in trace.names:
        yield on.NamedOperators()
    if trace.inlined:
        yield on.NamedVariables()
    if trace.ran_code and "decimal" in sys.modules:
        yield on.DecimalContext()
    may_hold_group = trace.ran or trace.log.of(events.HeldGroup)
    if state.is_distributed() and not trace.names.isdisjoint(
        ranks.QUERIES | (ranks.GROUP_MEMBERS if may_hold_group else set())
    ):
        yield on.Rank()
    if trace.log.of(events.SearchedModules):
        yield from _modules_open_to_libraries(trace)


def _modules_open_to_libraries(trace: Trace) -> Iterator[Dependency]:
    """A library that holds one of the user's modules can read only the globals whose names it has at hand."""
    for name, module in sorted(sys.modules.items()):
        if isinstance(module, ModuleType) and is_users(module) and (name in trace.ran.values() or name in trace.words):
            yield from (
                on.Global(portable_name(name), word)
                for word in trace.words.among(vars(module))
                if not word.startswith("__")
            )


def _reached(trace: Trace, reach: Reach) -> Iterator[Dependency]:
    called = {event.name for event in trace.log.of(events.CalledOperator)}
    for name in sorted(filter(operators.is_custom, reach.operators | called)):
        yield on.Operator(name)
        if operators.has_native_kernels(name):
            yield from map(on.NativeLibrary, native.libraries_naming(name))
        if (package := name.partition("::")[0]) in sys.modules:
            yield on.Version(package)
    if trace.ran_code:
        yield from map(on.OperatorsIn, sorted(reach.namespaces))
        yield from map(on.LibraryMembers, sorted(reach.libraries))


def _remembered_answers(trace: Trace, reach: Reach) -> Iterator[Dependency]:
    observed = [event.dependency for event in trace.log.of(events.Observed)]
    before = {known.place: known for known in observed if isinstance(known, on.RememberedAnswers)}
    for place in sorted(reach.memoized) if trace.ran_code else ():
        yield before[place].and_since() if place in before else on.RememberedAnswers.already(place)


def _undescribed_code(trace: Trace, reach: Reach) -> Iterator[Dependency]:
    """Code that no description covers is pinned by its source file."""
    traced = trace.inlined | trace.ran
    covered = reach.codes.union(*(nested_codes(code)[1:] for code in trace.abandoned | traced))
    for code, module in (trace.abandoned | traced).items():
        if code in covered or (module != "__main__" and not os.path.isfile(code.co_filename)):
            continue  # Code without a file was generated by exec, from code that is covered in its own right.
        if module and (is_installed(code.co_filename) or _file_defines(module, code, code in traced)):
            yield on.SourceFile(portable_name(module))
        elif code in traced:
            raise Bypass(f"a later process could not check that {code.co_name} in {code.co_filename} is unchanged")


def _packages(trace: Trace, reach: Reach) -> Iterator[Dependency]:
    """The versions and the native code of the packages that were involved, and the real names of the user's modules."""
    modules = {*trace.abandoned.values(), *trace.inlined.values(), *trace.ran.values()}
    if trace.ran_code:
        modules |= reach.origins | {event.module for event in trace.log.of(events.CalledNative)}
    for package in sorted(
        {package_of(name) for name in modules if name and not is_toolchain(name)} & sys.modules.keys()
    ):
        if not is_users(sys.modules[package]):
            yield on.Version(package)
        yield from map(on.Extension, native.extensions_in(package) if trace.ran_code else ())
    strings = trace.constants | trace.computed
    for name in sorted(name for name in modules | reach.origins if name in sys.modules and is_users(sys.modules[name])):
        spelled = ("__main__", "__mp_main__", f"{name}.")
        if "__module__" in trace.words or any(text in string for string in strings for text in spelled):
            yield on.RealName(portable_name(name))


def _left_out(
    trace: Trace, observer: Observer, holders: list[Dependency], constants: Collection[torch.Tensor]
) -> Iterator[Dependency]:
    """What descriptions have left out, wherever the trace may have used it."""
    left_out = {holder: observer.reach_of(holder).left_out for holder in holders}
    tensors = [item for item in itertools.chain(*left_out.values()) if isinstance(item, torch.Tensor)]
    bound = set(map(_memory_of, constants))
    # A constant that the trace made, as `torch.tensor([...])` does, may hold elements that C++ has read.
    is_made = bool(bound) and bool(bound.difference(map(_memory_of, tensors)))
    reads_elements = is_made or bool(trace.log.of(events.ReadElements)) or tracers.suspends_tracing(trace.names)
    computes_names = trace.computes_names()
    labels = {item.labels for item in itertools.chain(*left_out.values()) if isinstance(item, SetOrder)}

    def may_iterate(path: tuple[str, ...]) -> bool:
        is_named = any(process_values.may_iterate(code, label) for label in path for code in trace.ran)
        return is_named or computes_names or (bool(trace.ran) and not path)

    iterated = set(filter(may_iterate, labels))

    def counts(item: object) -> bool:
        if isinstance(item, torch.Tensor):
            return trace.ran_code and (reads_elements or _memory_of(item) not in bound)
        if isinstance(item, SetOrder):
            return item.labels in iterated
        if isinstance(item, NativeCode):
            return False
        return trace.has_any(CHECKPOINT_NAMES if isinstance(item, CheckpointName) else _READS_LOG_LEVEL)

    for holder, items in left_out.items():
        positions = tuple(position for position, item in enumerate(items) if counts(item))
        if positions and holder != MADE_FAKE:
            yield on.Contents((holder,), positions)
    if trace.has_any(_READS_DOCSTRINGS):
        yield on.Docstrings(tuple(holder for holder in holders if observer.reach_of(holder).docstrings))
    if trace.ran_code:
        yield on.SharedObjects(tuple(holder for holder in holders if observer.reach_of(holder).objects))
        yield on.SharedMemory(tuple(holder for holder, items in left_out.items() if any(map(torch.is_tensor, items))))


def _memory_of(tensor: torch.Tensor) -> int:
    return id(tensor.untyped_storage())


def _file_defines(module: str, code: CodeType, whole: bool) -> bool:
    """Whether the file still holds the code. With `whole`, it must have no closure, which a file cannot pin."""
    try:
        compiled = compile(Path(str(sys.modules[module].__file__)).read_bytes(), module, "exec", dont_inherit=True)
    except (AttributeError, OSError, SyntaxError, ValueError):
        return False
    is_closed = not whole or set(code.co_freevars) <= {"__class__"}
    return is_closed and code_digest(code) in map(code_digest, nested_codes(compiled))
