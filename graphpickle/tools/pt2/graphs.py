"""The text in a program's JSON. torch executes the graph's code as it builds it, so no text may be able to be code."""

import math
import operator
import types
from collections.abc import Iterator

import torch

from graphpickle._format import text
from graphpickle._format.guards import is_guard
from graphpickle._targets.names import name_of
from graphpickle._targets.table import OPERATORS, Name
from graphpickle._targets.trust import Trust
from graphpickle._torch.operators import find_operator
from graphpickle.errors import GraphPickleError, MissingNameError, UntrustedError
from graphpickle.options import Limits
from graphpickle.tools.pt2.archive import needs_running
from graphpickle.tools.pt2.expressions import check_expressions

# Fields whose text is data: it is compared, printed with repr(), or checked by the save that follows.
_DATA = frozenset(
    """as_string as_strings as_float as_floats as_float_lists real imag fqn torch_version metadata
    parameter_name buffer_name tensor_constant_name custom_obj_name user_input_name forward_arg_names field_names
    in_spec out_spec""".split()
)
_PACKAGES = {"torch": torch, "math": math, "_operator": operator}


def check_program(document: dict[str, object], trust: Trust, limits: Limits) -> None:
    """Any field that is not known to be data must hold an identifier, so a newer torch's fields fail closed."""
    sizes, targets = set(document["range_constraints"]), []  # type: ignore[call-overload]
    for field, value in _texts(document, "", limits):
        if field == "expr_str":
            sizes.add(value)
        elif field in ("target", "as_operator"):
            targets.append(value)
        elif field == "as_custom_obj":
            raise needs_running("the graph uses a script object")
        elif field == "guards_code":
            if not is_guard(value):
                raise needs_running(f"the guard {value!r:.100} is more than arithmetic on the inputs")
        elif value not in ("", "from") and not text.is_identifier(value):  # aten.random_ has a keyword `from`
            raise needs_running(f"the {field!r:.50} {value!r:.100} is no identifier")
    limits.enforce("max_nodes", len(targets))
    check_expressions(sizes, limits)
    names = [_name_of_target(target) for target in dict.fromkeys(targets)]
    if untrusted := [str(name) for name in names if not trust.allows(name)]:
        raise UntrustedError(untrusted)
    for name in names:
        trust.resolve(name)  # for a custom operator, this imports the trusted package that registers it


def _texts(value: object, field: str, limits: Limits, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each string with the name of its field. On the way it drops the metadata that torch must not resolve."""
    limits.enforce("max_depth", depth // 4)  # a subgraph lies some levels of JSON below its graph
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, field, limits, depth + 1)
    elif isinstance(value, dict):
        # The keys of these are the user's own, and so say nothing about what lies below them.
        has_free_keys = field.endswith("values") or field in ("as_string_to_argument", "range_constraints")
        if field == "as_custom_obj":
            yield field, ""
        if isinstance(metadata := value.get("metadata"), dict) and not _has_harmless_sources(metadata):
            del metadata["source_fn_stack"]
        for key, item in value.items():
            if has_free_keys or key not in _DATA:
                yield from _texts(item, "" if has_free_keys else key, limits, depth + 1)


def _has_harmless_sources(metadata: dict[str, object]) -> bool:
    """torch follows these paths with getattr(), and `torch.os.environ` would end up in the converted file."""
    paths = [source.partition(",")[2] for source in str(metadata.get("source_fn_stack", "")).split(";")]
    try:
        names = [_name_of_target(path) for path in paths if path.startswith((*_PACKAGES, "#"))]
    except GraphPickleError:
        return False
    return all(find_operator(name.path) is not None for name in names if name.module == OPERATORS)


def _name_of_target(target: str) -> Name:
    """That of the object which torch will find, without the imports that getattr() could set off."""
    if target.startswith(f"{OPERATORS}.") and all(map(str.isidentifier, target.split("."))):
        return Name(OPERATORS, target.removeprefix(f"{OPERATORS}."))
    package, *path = target.split(".")
    if package not in _PACKAGES:
        raise needs_running(f"a node calls {target!r:.100}, which is no operator")
    found: object = _PACKAGES[package]
    for step in path:
        found = vars(found).get(step) if isinstance(found, types.ModuleType | type) else None
        found = getattr(found, "__func__", found) if isinstance(found, staticmethod) else found
    if not callable(found) or (name := name_of(found)) is None:
        raise MissingNameError(
            f"{target!r:.100} is not defined in torch {torch.__version__}",
            remedy="Read it with the torch that wrote it.",
        )
    return name
