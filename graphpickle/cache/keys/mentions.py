"""What one function's bytecode can reach through globals and imports.

A mention is a root and the attributes that are taken from it on the spot, as `config.model.depth` is. Where a mention
ends on a module, that module is passed on as a value, and anything in it may be read.
"""

import dataclasses
import dis
import functools
import importlib.util
from collections.abc import Iterator
from types import CodeType

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOOKS_UP = ("BINARY_SUBSCR", "PRECALL", "CALL", "CALL_METHOD")
_IGNORED = ("EXTENDED_ARG", "PUSH_NULL", "NOP", "CACHE")


@dataclasses.dataclass(frozen=True)
class Mention:
    module: str | None
    """An imported module, or None for the function's own globals."""
    names: tuple[str, ...]
    constant: object = None
    """A constant that is looked up in it, as in `sys.modules["name"]` and `"name" in sys.modules`."""


@functools.lru_cache(maxsize=1 << 12)
def mentions(code: CodeType, package: str | None) -> tuple[tuple[Mention, ...], tuple[str, ...]]:
    """Also the names of the modules that the code imports."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IGNORED]
    found, imported = [], []
    for index, step in enumerate(steps):
        if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.append(Mention(None, (step.argval,)))
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.append(_mention(None, (step.argval,), steps, index))
        elif step.opname == "IMPORT_NAME":
            level, wanted = steps[index - 2].argval, steps[index - 1].argval
            name = importlib.util.resolve_name("." * level + step.argval, package)
            imported.append(name)
            found += _imported(name, wanted, steps, index)
    return tuple(dict.fromkeys(found)), tuple(imported)


def strings_in(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, bytes):
            yield constant.decode(errors="surrogateescape")
        elif isinstance(constant, tuple | frozenset):
            yield from strings_in(constant)


def _mention(module: str | None, names: tuple[str, ...], steps: list[dis.Instruction], index: int) -> Mention:
    end = index + 1
    while end < len(steps) and steps[end].opname in _ATTRIBUTE:
        names += (steps[end].argval,)
        end += 1
    before, after = steps[index - 1], steps[end : end + 2]
    key = None
    if after[0].opname == "CONTAINS_OP" and before.opname == "LOAD_CONST":
        key = before.argval
    elif after[0].opname == "LOAD_CONST" and (after[1].opname in _LOOKS_UP or after[1].argrepr == "[]"):
        key = after[0].argval
    return Mention(module, names, key)


def _imported(name: str, wanted: tuple[str, ...] | None, steps: list[dis.Instruction], index: int) -> Iterator[Mention]:
    """The uses of each variable that an import statement binds."""
    after = steps[index + 1 :]
    stores = [step for step in after if step.opname.startswith("STORE_")]
    bindings: list[tuple[str, tuple[str, ...], dis.Instruction]]
    if wanted:
        bindings = [(name, (member,), store) for member, store in zip(wanted, stores, strict=False)]
    else:  # `import a.b` binds a, and `import a.b as c` binds a.b.
        bindings = [(name if after[0].opname == "IMPORT_FROM" else name.partition(".")[0], (), stores[0])]
    for module, names, store in bindings:
        if store.opname != "STORE_FAST":  # Other functions see the variable too.
            yield Mention(module, names)
            continue
        for position, step in enumerate(steps):
            variables = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if "LOAD_FAST" in step.opname and store.argval in variables:
                is_last = variables[-1] == store.argval and variables.count(store.argval) == 1
                yield _mention(module, names, steps, position) if is_last else Mention(module, names)
