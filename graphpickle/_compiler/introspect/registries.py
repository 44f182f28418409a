"""The compiler's tables of decompositions, lowerings and patterns, as the user has left them.

Inductor's tables exist only once it is imported, which a hit avoids. So a table that is not imported must count as
equal to one that nobody has changed, and what compiling itself adds to a table must not count.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch._decomp import global_decomposition_table

from graphpickle._compiler import support
from graphpickle._compiler.introspect.operators import is_custom
from graphpickle._compiler.introspect.origins import digest, is_foreign, is_toolchain
from graphpickle._compiler.introspect.patches import by_version

Table = dict[Any, Any]

_INDUCTOR_TABLES = {"torch._inductor.decomposition": "decompositions", "torch._inductor.lowering": "lowerings"}
_EXTENSION_TABLES = {"torch._inductor.codegen.common": "custom_backend_passes"}
if support.is_at_least("2.13.0.dev0"):
    _EXTENSION_TABLES["torch._inductor.lowering"] = "user_lowerings"
_PATTERN_MODULES = ("pre_grad", "joint_graph", "post_grad")

_pristine: dict[str, str] = {}
"""By module, the hash of its table as it was when the cache itself imported it."""
_before_compiling: dict[str, Table] = {module: {} for module in _INDUCTOR_TABLES}
"""By module, the entries that compiling has changed, with their earlier values. None stands for an absent one."""


def foreign_entries() -> list[tuple[str, object]]:
    """Decompositions, lowerings, patterns and device passes that hold code from outside torch."""
    found: list[tuple[str, object]] = []
    for title, table in _all_tables():
        for key, entry in _foreign_rows(table).items():
            if not (isinstance(key, torch._ops.OpOverload) and is_custom(key.name())):
                found.append((f"{title} of {key}", entry))
    for title, patterns in _pattern_passes():
        for entry in {id(entry): entry for entries in patterns.values() for entry in entries}.values():
            if functions := _foreign_parts(entry):
                found.append((f"pattern in {title}", [entry.pattern, *functions]))
    return sorted(found, key=lambda pair: pair[0])


def entries_for(operator: str) -> list[object]:
    """What the user has registered with the compiler for a custom operator."""
    found = [
        (f"{title} of {key}", entry)
        for title, table in _all_tables()
        for key, entry in _foreign_rows(table).items()
        if isinstance(key, torch._ops.OpOverload) and key._schema.name == operator
    ]
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def decompositions_digest() -> str:
    """Which of ATen's operators have a decomposition or a meta function, and by which name."""
    return digest(repr(list(map(_live_table_digest, global_decomposition_table.values()))))


def inductor_digests(pristine: tuple[str, ...]) -> tuple[str, ...]:
    """The same for each of Inductor's tables. `pristine` stands in for those that are not imported."""
    return tuple(
        _table_digest(_table(module) | _before_compiling[module]) if module in sys.modules else default
        for module, default in zip(_INDUCTOR_TABLES, pristine, strict=True)
    )


def pristine_digests() -> tuple[str, ...]:
    """Empty for a table that the program imported before the cache did."""
    return tuple(_pristine.get(module, "") for module in _INDUCTOR_TABLES)


def import_inductor() -> None:
    """Call this before anything that would import Inductor's tables, so that their pristine state is known."""
    missing = [module for module in _INDUCTOR_TABLES if module not in sys.modules]
    if missing:
        importlib.import_module("torch._inductor.compile_fx")
        support.require_names()
        _pristine.update({module: _table_digest(_table(module)) for module in missing})


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """What Inductor adds to its tables within this block is left out of their hashes."""
    import_inductor()
    before = {module: dict(_table(module)) for module in _INDUCTOR_TABLES}
    try:
        yield
    finally:
        for module, old in before.items():
            new = _table(module)
            for key in old.keys() | new.keys():
                if old.get(key) is not new.get(key):
                    _before_compiling[module].setdefault(key, old.get(key))


def _table(module: str) -> Table:
    return getattr(sys.modules[module], _INDUCTOR_TABLES[module])


@by_version
def _foreign_rows(table: Table) -> Table:
    """torch wraps a lowering, and the wrapper takes the module of the function that it wraps."""
    rows = list(table.items())
    return {
        key: entry
        for key, entry in rows
        if is_foreign(entry) or not is_toolchain(getattr(entry, "__module__", None) or "torch")
    }


def _table_digest(table: Table) -> str:
    rows = [
        f"{key._name} {getattr(entry, '__qualname__', '')}"
        for key, entry in list(table.items())
        if entry is not None and type(key) is torch._ops.OpOverload and key._name.startswith("aten::")
    ]
    return digest("\n".join(sorted(rows)))


_live_table_digest = by_version(_table_digest)


def _all_tables() -> Iterator[tuple[str, Table]]:
    for kind, table in global_decomposition_table.items():
        yield f"{kind} decomposition", table
    for module, name in (*_INDUCTOR_TABLES.items(), *_EXTENSION_TABLES.items()):
        if module in sys.modules:
            yield name, getattr(sys.modules[module], name)


def _pattern_passes() -> Iterator[tuple[str, dict[Any, list[Any]]]]:
    if "torch._inductor.pattern_matcher" not in sys.modules:
        return
    from torch._inductor.pattern_matcher import PatternMatcherPass

    for short_name in _PATTERN_MODULES:
        module = sys.modules.get(f"torch._inductor.fx_passes.{short_name}")
        for name, value in vars(module).items() if module else ():
            for index, item in enumerate(value if type(value) is list else [value]):
                if type(item) is PatternMatcherPass:
                    yield f"{short_name}.{name}[{index}]", item.patterns


def _foreign_parts(entry: object) -> list[object]:
    """A replacement pattern keeps the user's functions in the closures of torch's."""
    functions = [value for value in vars(entry).values() if type(value) is FunctionType]
    cells = [cell for function in functions for cell in function.__closure__ or ()]
    held = [cell.cell_contents for cell in cells if "empty" not in repr(cell)]
    return [value for value in (*functions, *held) if is_foreign(value)]
