"""The dependencies that only a look-up checks. Those that every call checks are in `_compiler/guards/kinds.py`.

The manifest of an export may come from a stranger. So nothing here evaluates text, and only a signed one may import.
"""

import builtins
import dataclasses
import decimal
import functools
import importlib
import importlib.metadata
import inspect
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType

import torch

from graphpickle._compiler import machine
from graphpickle._compiler.dependency import Dependency, Observer, Reach, SetOrder
from graphpickle._compiler.guards import kinds, tensors
from graphpickle._compiler.introspect import operators, registries, state, values
from graphpickle._compiler.introspect.origins import (
    code_digest,
    digest,
    find_module,
    is_foreign,
    is_toolchain,
    is_users,
    package_of,
    portable_name,
    scope_of,
)
from graphpickle.cache.keys import memos, native, objects, questions
from graphpickle.cache.keys.describe import Describer

_UNDEFINED = object()
_SHORT_HASH = 16  # A whole hash in a manifest would let its reader work out the key.


@dataclasses.dataclass(frozen=True)
class OnName(Dependency):
    """A dependency on something that the program may have named by text from outside."""

    name: str

    def program_text(self) -> Iterable[str]:
        return [self.name]


@dataclasses.dataclass(frozen=True)
class OnModule(Dependency):
    module: str
    """Its `portable_name`."""

    def find(self, observer: Observer) -> ModuleType:
        module = find_module(self.module)
        # A top-level module is imported only by `Import`. This one may be the main script of another program.
        if (
            module is None
            and observer.may_import
            and (is_toolchain(self.module) or package_of(self.module) in sys.modules)
        ):
            module = importlib.import_module(self.module)
        if module is None:
            raise LookupError(self.module)
        return module


# The process and its surroundings


class EnvironmentVariable(OnName):
    title = "environment variable"

    def observe(self, observer: Observer) -> str:
        return observer.describe(os.environ.get(self.name))


class WholeEnvironment(Dependency):
    title = "the whole environment"

    def observe(self, observer: Observer) -> str:
        return observer.describe(sorted(os.environ.items()))


class NamedVariables(Dependency):
    """Dynamo folds or inlines the calls that read the environment, so each string that it held may name a variable."""

    title = "environment variables"

    def observe(self, observer: Observer) -> str:
        names = sorted(filter(observer.words.has_string, os.environ))
        return (
            " ".join(f"{observer.words.shown(name)}={observer.describe(os.environ[name])}" for name in names) or "none"
        )


class File(OnName):
    title = "file"

    def observe(self, observer: Observer) -> str:
        return f"#{digest(Path(self.name).read_bytes())}" if os.path.isfile(self.name) else "absent"


@dataclasses.dataclass(frozen=True)
class Answer(Dependency):
    """What a function of Python's or torch's returns, such as `os.path.exists`."""

    function: str
    arguments: str = "{}"
    """The `repr` of a dict of plain values, by position or name."""

    def observe(self, observer: Observer) -> str:
        return questions.answer(
            questions.Question(self.function, self.arguments), observer.describe, observer.may_import
        )

    def explain(self) -> str:
        return f"answer to {self.function} {self.arguments}".removesuffix(" {}")

    def program_text(self) -> Iterable[str]:
        return questions.text_in(self.arguments)


class LoggerLevel(OnName):
    title = "level of the logger"

    def observe(self, observer: Observer) -> str:
        return repr(content_of(logging.getLogger(self.name)))


class HashSeed(Dependency):
    title = "the hash seed, which decides the order of a set that the trace used (PYTHONHASHSEED)"

    def observe(self, observer: Observer) -> str:
        return f"#{digest(str(hash('graphpickle')))}"


class DecimalContext(Dependency):
    title = "decimal context"

    def observe(self, observer: Observer) -> str:
        context = decimal.getcontext()
        return repr((context.prec, context.rounding, context.Emin, context.Emax, context.clamp))


class Rank(Dependency):
    title = "rank"

    def observe(self, observer: Observer) -> str:
        return str(torch.distributed.get_rank())


# The machine


class Threads(Dependency):
    title = "number of threads"

    def observe(self, observer: Observer) -> str:
        return str(torch.get_num_threads())


@dataclasses.dataclass(frozen=True)
class Processor(Dependency):
    """Kernels fit any processor that has the features of the one that they were built for."""

    built_for: tuple[tuple[str, str], ...]
    title = "processor"
    is_about_machine = True

    @classmethod
    def here(cls) -> "Processor":
        return cls(tuple(machine.describe_machine().items()))

    def rank(self) -> int:
        return machine.strength(dict(self.built_for))

    def observe(self, observer: Observer) -> str:
        misfit = machine.misfit(dict(self.built_for), [])
        return f"unfit: {misfit}" if misfit else "fit for the kernels"


@dataclasses.dataclass(frozen=True)
class Device(Dependency):
    name: str
    """As `state.device_name` gives it."""
    title = "device"
    is_about_machine = True

    def observe(self, observer: Observer) -> str:
        return state.device_model(self.name)


class CurrentDevices(Dependency):
    """Descriptions leave out the index of the current device. This puts it back, where a result depends on it."""

    title = "index of the current device"

    def observe(self, observer: Observer) -> str:
        return " ".join(f"{kind}:{state.current_index(kind)}" for kind in state.accelerators()) or "none"


# Modules


class Import(OnName):
    """Importing may define operators and fill in modules, so a manifest has these first."""

    title = "import of"

    def observe(self, observer: Observer) -> str:
        if sys.modules.get(self.name) is None and not observer.may_import:
            return "not imported"
        try:
            importlib.import_module(self.name)
        except Exception as error:
            return type(error).__name__
        return "possible"

    def program_text(self) -> Iterable[str]:
        return ()  # It has to be in the first stage, and a module's name is no secret.


class ImportedModules(Dependency):
    """Which of the trace's strings are keys of `sys.modules`, other than what torch imports as it works."""

    title = "imported modules"

    def observe(self, observer: Observer) -> str:
        return " ".join(
            sorted(name for name in list(sys.modules) if observer.words.has_string(name) and not is_toolchain(name))
        )


@dataclasses.dataclass(frozen=True)
class Global(OnModule):
    name: str

    def observe(self, observer: Observer) -> str:
        module = self.find(observer)
        if is_toolchain(module.__name__):
            return _toolchain_member(module, self.name, observer, is_named=True)
        value = scope_of(module).get(self.name, _UNDEFINED)
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return f"module {portable_name(value.__name__)}"  # What is read from it has dependencies of its own.
        if value is not _UNDEFINED:
            return observer.describe(value, self.name)
        builtin = vars(builtins).get(self.name, len)
        is_planted = not callable(builtin) or is_foreign(builtin)
        fallbacks = [builtin if is_planted else None, vars(module).get("__getattr__"), type(module)]
        return f"undefined {observer.describe(fallbacks)}"

    def explain(self) -> str:
        return f"global {self.module}:{self.name}"


class AllGlobals(OnModule):
    title = "every global of"

    def observe(self, observer: Observer) -> str:
        return observer.describe(self.find(observer))


class LibraryMembers(OnModule):
    """Of an installed module that a trace held as a value: its plain values, and what the trace had a word for."""

    title = "members of"

    def observe(self, observer: Observer) -> str:
        module, words = self.find(observer), observer.words
        if is_toolchain(module.__name__):
            texts = {name: _toolchain_member(module, name, observer) for name in words.among(dir(module))}
            return "#" + digest(repr({name: text for name, text in texts.items() if text != "None"}))
        members = objects.module_members(module)
        counted = {name: value for name, value in members.items() if name in words or values.is_immutable(value)}
        return observer.describe({name: value for name, value in counted.items() if not _loads_lazily(module, value)})


class SourceFile(OnModule):
    """For code that no description covers."""

    title = "source file of"

    def observe(self, observer: Observer) -> str:
        module = self.find(observer)
        source = Path(str(module.__file__)).read_bytes()
        is_compiled = is_users(module) and str(module.__file__).endswith(".py")  # Comments then do not count.
        return "#" + (code_digest(compile(source, "", "exec", dont_inherit=True)) if is_compiled else digest(source))


class RealName(OnModule):
    """`__main__` or the module's own name, for a trace that may have looked at which."""

    title = "name of the module"

    def observe(self, observer: Observer) -> str:
        return self.find(observer).__name__


class Version(OnModule):
    title = "version of"

    def observe(self, observer: Observer) -> str:
        versions = installed_version(self.module), vars(self.find(observer)).get("__version__")
        return " ".join(dict.fromkeys(str(version) for version in versions if version)) or "none"


class Extension(OnModule):
    title = "extension module"

    def observe(self, observer: Observer) -> str:
        return native.identity_of(str(self.find(observer).__file__))


@dataclasses.dataclass(frozen=True)
class NativeLibrary(Dependency):
    file_name: str
    title = "library"

    def observe(self, observer: Observer) -> str:
        file = native.loaded_files().get(self.file_name)
        return native.identity_of(file) if file else "not loaded"


@dataclasses.dataclass(frozen=True)
class RememberedAnswers(Dependency):
    """Those of a function under `lru_cache`. One that a trace works out by itself need not be remembered yet."""

    place: str
    answers: tuple[tuple[str, str | None], ...]
    """A hash of each call that the trace may have made. One that it worked out comes with a hash of the answer."""
    title = "remembered answers of"

    @classmethod
    def already(cls, place: str) -> "RememberedAnswers":
        return cls(place, tuple((call, None) for call in sorted(_answers(place))))

    def and_since(self) -> "RememberedAnswers":
        """The answers that have been worked out since this was made."""
        known = dict(self.answers)
        new = sorted(pair for pair in _answers(self.place).items() if pair[0] not in known)
        return RememberedAnswers(self.place, tuple((call, answer[:_SHORT_HASH]) for call, answer in new))

    def observe(self, observer: Observer) -> str:
        OnModule(self.place.partition(":")[0]).find(observer)
        present = _answers(self.place)
        texts = [
            present.get(call, answer)[:_SHORT_HASH] if answer else present.get(call) for call, answer in self.answers
        ]
        return "#" + digest(repr(texts))


# Operators and the compiler's tables


@dataclasses.dataclass(frozen=True)
class Operator(Dependency):
    name: str
    title = "operator"

    def observe(self, observer: Observer) -> str:
        return observer.describe([operators.definition(self.name), registries.entries_for(self.name)])


class NamedOperators(Dependency):
    title = "custom operators"

    def observe(self, observer: Observer) -> str:
        words = observer.words
        return " ".join(operators.custom_names(lambda namespace, name: namespace in words and name in words)) or "none"


@dataclasses.dataclass(frozen=True)
class OperatorsIn(Dependency):
    namespace: str
    """Empty for all."""
    title = "operators in"

    def observe(self, observer: Observer) -> str:
        return observer.describe(operators.custom_names(lambda namespace, _: self.namespace in (namespace, "")))


@dataclasses.dataclass(frozen=True)
class InductorTables(Dependency):
    pristine: tuple[str, ...]
    title = "Inductor's decompositions and lowerings"

    def observe(self, observer: Observer) -> str:
        return " ".join(f"#{text}" for text in registries.inductor_digests(self.pristine))


# Absence


class NamesIn(kinds.OnSource):
    """Which of the trace's words name something in a container, an object or a module."""

    title = "names in"

    def observe(self, observer: Observer) -> str:
        value, words = self.value(observer), observer.words
        if isinstance(value, ModuleType):
            return (
                " ".join(name for name in words.among(vars(value)) if not _loads_lazily(value, vars(value)[name]))
                or "none"
            )
        names = [*objects.attributes(value), *tensors.module_entries(value)]
        found = [words.shown(name) for name in words.among(names) if not values.is_mark(name)]
        if isinstance(value, dict | set | frozenset):
            found += sorted(self._keys(kinds.keys(value), observer))
        return " ".join(found) or "none"

    def _keys(self, present: Iterable[object], observer: Observer) -> Iterable[str]:
        """Keys other than text leave no word behind, so they all count, except the classes in torch's registries."""
        is_registry = self.source.startswith(("module('torch')", "module('torch."))
        for key in present:
            if isinstance(key, str | bytes):
                word = key if isinstance(key, str) else key.decode(errors="surrogateescape")
                yield from (
                    [observer.words.shown(word)] if word in observer.words and not values.is_dynamo_global(word) else []
                )
            elif not (is_registry and isinstance(key, type) and is_toolchain(key.__module__)):
                yield observer.describe(kinds.shallow_key(key))


class AllNamesIn(kinds.OnSource):
    title = "all names in"

    def observe(self, observer: Observer) -> str:
        value = self.value(observer)
        if isinstance(value, ModuleType):  # The toolchain's fill up as they are used.
            return observer.describe(() if is_toolchain(value.__name__) else tuple(objects.module_members(value)))
        is_class = isinstance(value, type)
        classes = [cls for cls in (value if is_class else type(value)).__mro__ if not is_toolchain(cls.__module__)]
        names = [name for cls in classes for name in objects.class_members(cls)]
        own = [] if is_class else [*objects.attributes(value), *tensors.module_entries(value)]
        return observer.describe(tuple(sorted(name for name in (*names, *own) if not values.is_mark(name))))


# What the descriptions of other dependencies have left out


@dataclasses.dataclass(frozen=True)
class OnReaches(Dependency):
    holders: tuple[Dependency, ...]

    def reach(self, observer: Observer) -> Reach:
        total = Reach()
        for holder in self.holders:
            total.include(observer.reach_of(holder))
        return total

    def program_text(self) -> Iterable[str]:
        return [text for holder in self.holders for text in holder.program_text()]


@dataclasses.dataclass(frozen=True)
class Contents(OnReaches):
    positions: tuple[int, ...]
    """In `Reach.left_out`."""

    def observe(self, observer: Observer) -> str:
        left_out = self.reach(observer).left_out
        return "#" + digest(repr([content_of(left_out[position]) for position in self.positions]))

    def explain(self) -> str:
        return f"elements of tensors, or order of sets, in {self.holders[0].explain().strip()}"


class SharedMemory(OnReaches):
    title = "tensors that share memory"

    def observe(self, observer: Observer) -> str:
        found = [item for item in self.reach(observer).left_out if isinstance(item, torch.Tensor)]
        return "#" + digest(repr((values.first_of_each(*found), values.shared_memory(*found))))


class SharedObjects(OnReaches):
    title = "which objects are one"

    def observe(self, observer: Observer) -> str:
        return "#" + digest(repr(values.first_of_each(*self.reach(observer).objects)))


class Docstrings(OnReaches):
    title = "docstrings"

    def observe(self, observer: Observer) -> str:
        return "#" + digest(repr(sorted(self.reach(observer).docstrings)))


def is_loaded_on_use(dependency: Dependency) -> bool:
    """Whether this is a global that an installed package imports when it is first used, as any later use would."""
    if not isinstance(dependency, Global) or (module := find_module(dependency.module)) is None:
        return False
    return not is_users(module) and _loads_lazily(module, vars(module).get(dependency.name))


def content_of(item: object) -> object:
    """What a description has left out of an item of `Reach.left_out`."""
    if isinstance(item, torch.Tensor):
        return values.tensor_content(item)
    if isinstance(item, logging.Logger):
        return item.level, item.getEffectiveLevel(), item.disabled, item.manager.disable
    return item.text if isinstance(item, SetOrder) else item


def _answers(place: str) -> Mapping[str, str]:
    answers, describe = {}, Describer()
    for arguments, answer in memos.remembered(memos.at(place)):
        with describe.collecting() as reach:
            call, text = describe(arguments), describe(answer)
        contents = [content_of(item) for item in reach.left_out if not isinstance(item, logging.Logger)]
        answers[digest(call)[:_SHORT_HASH]] = digest(repr((text, contents)))
    return answers


def _toolchain_member(module: ModuleType, name: str, observer: Observer, is_named: bool = False) -> str:
    """The versions stand for functions, classes and submodules, some of which appear only when they are first used."""
    is_computed = type(module) is not ModuleType and not values.is_operator_namespace(module)
    value = getattr(module, name, None) if is_computed else vars(module).get(name)
    if isinstance(value, ModuleType):
        is_settled = is_toolchain(value.__name__) and vars(value).get("__spec__") is not None
        return "None" if is_settled or values.is_operator_namespace(value) else f"module {value.__name__}"
    # A table may be one of the tracer's own, so it counts only where the user's code asks for just that one.
    is_plain = values.is_immutable(value) or value is sys.argv or (is_named and type(value) in (list, dict, set))
    is_outsiders = is_foreign(value) or not is_toolchain(type(value).__module__)
    return observer.describe(value, name) if is_plain or is_outsiders else "None"


def _loads_lazily(module: ModuleType, value: object) -> bool:
    """Whether a member may be there only because something has used it: a submodule, or a library's own definition."""
    if isinstance(value, ModuleType):
        return value.__name__.startswith(f"{module.__name__}.")
    is_definition = inspect.isclass(value) or inspect.isroutine(value)
    return is_definition and not is_users(module) and package_of(value.__module__) == package_of(module.__name__)


@functools.cache
def installed_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return ""
