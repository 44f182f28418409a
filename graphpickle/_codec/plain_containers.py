"""`plain_containers=True`: the classes in which inputs and outputs are arranged become dicts and tuples.

The tables are rewritten before trust is checked, so such a class is never imported. One whose pytree context names
its fields becomes a dict, and any other a tuple.
"""

import contextlib
import re
from collections.abc import Iterator

from graphpickle._format import schema
from graphpickle._format.schema import NOTHING, Operand, Row
from graphpickle._format.tables import Tables
from graphpickle._format.validate.reach import reached_from
from graphpickle._format.validate.values import validate_values
from graphpickle._targets.table import Name
from graphpickle._targets.trust import Trust
from graphpickle.errors import Argument, MissingNameError, Phrase, UntrustedError

_FIELDS_IN_GUARD = re.compile(r"(?<=\])(\.\w+(?![\w(]))+")
OFFER = Phrase(
    "To get dicts and tuples in place of input and output classes, pass ", Argument("plain_containers", True), "."
)


@contextlib.contextmanager
def offering_plain_containers(tables: Tables) -> Iterator[None]:
    """Adds the option to the remedy of an error that is about such a class."""
    try:
        yield
    except UntrustedError as error:
        if {str(name) for name in _container_classes(tables).values()} & set(error.names):
            error.remedy = Phrase(error.remedy, " ", OFFER)
        raise
    except MissingNameError as error:
        if not any(f"{name} " in error.problem for name in _container_classes(tables).values()):
            raise
        raise MissingNameError(error.problem, remedy=Phrase(error.remedy, " ", OFFER)) from error.__cause__


def make_containers_plain(tables: Tables, trust: Trust) -> None:
    classes = {operand for operand, name in _container_classes(tables).items() if not _is_available(name, trust)}
    if not classes:
        return
    tables.forget_index()
    values = tables.values
    fields: dict[Operand, set[Row]] = {operand: set() for operand in classes}  # by class: the keys that it has had
    trees = [(operand, tree, schema.TreeSpec(values[tree.spec])) for operand, tree in tables.each(schema.Tree)]
    for operand, spec in list(tables.each(schema.TreeSpec)):
        if (cls := _class_of(spec)) in classes:
            keys = _keys(tables, spec)
            values[operand] = ("tree_spec", "tuple" if keys is None else "dict", keys, *spec.children)
            fields[cls].update([] if keys is None else [tables.items(keys)])
    for operand, tree, spec in trees:
        if _class_of(spec) in classes and len(tree.items) == len(spec.children):
            keys = _keys(tables, spec)
            values[operand] = ("tuple", *tree.items) if keys is None else _dict_row(tables.items(keys), tree.items)
    for operand, instance in list(tables.each(schema.Instance)):
        if instance.cls in classes:
            values[operand] = _plain_row(instance, fields[instance.cls])
    for operand, program in list(tables.each(schema.Program)):
        _adapt_program(
            tables, operand, program, classes, {key for keys in fields.values() for row in keys for key in row}
        )
    reached = reached_from(tables, {tables.root, *(operand for _, operand in tables.externals or ())})
    values[:] = [row if operand in reached else NOTHING for operand, row in enumerate(values)]
    validate_values(tables)


def _container_classes(tables: Tables) -> dict[Operand, Name]:
    views = {cls: tables.view_as(cls, schema.Name) for cls in {_class_of(s) for _, s in tables.each(schema.TreeSpec)}}
    return {cls: Name(view.module, view.path) for cls, view in views.items() if view is not None}


def _class_of(spec: schema.TreeSpec) -> Operand:
    return spec.context if spec.type == "named_tuple" else spec.type


def _is_available(name: Name, trust: Trust) -> bool:
    try:
        return trust.allows(name) and trust.resolve(name) is not None
    except (MissingNameError, UntrustedError):
        return False


def _keys(tables: Tables, spec: schema.TreeSpec) -> Operand:
    """A list that names the children. For a dataclass it comes before the list of the fields that are None."""
    if tables.tag(spec.context) != "list":
        return None
    for operand in (spec.context, *tables.items(spec.context)[:1]):
        names = tables.items(operand)
        is_list_of_names = tables.tag(operand) == "list" and all(type(name) is str for name in names)
        if is_list_of_names and len(set(names)) == len(names) == len(spec.children):
            return operand
    return None


def _dict_row(keys: Row, items: Row) -> Row:
    return "dict", *(part for pair in zip(keys, items, strict=True) for part in pair)


def _plain_row(instance: schema.Instance, known_keys: set[Row]) -> Row:
    """Of an example input. It stays as it is where only its class could take it apart."""
    if isinstance(instance, schema.NamedTupleValue):
        return "tuple", *instance.items
    if isinstance(instance, schema.Record):
        pairs = instance.pairs
        filled = {name for name, value in pairs.items() if value is not None}
        for keys in sorted(known_keys, key=len):
            if filled <= set(keys) <= pairs.keys():
                return _dict_row(keys, tuple(pairs[key] for key in keys))
    return instance.row


def _adapt_program(
    tables: Tables, operand: int, program: schema.Program, classes: set[Operand], keys: set[Operand]
) -> None:
    guards = tables.items(program.guards)
    tables.values[program.guards] = ("list", *(with_keys(guard, keys) for guard in guards))
    # .module() reads the guards through the example inputs. A program that has none of those can do without these.
    if not guards and classes & reached_from(tables, {program.example_inputs}):
        position = schema.Program.position_of("example_inputs")
        tables.values[operand] = (*program.row[:position], None, *program.row[position + 1 :])


def with_keys(guard: Operand, keys: set[Operand]) -> Operand:
    """`L['batch'].ids` becomes `L['batch']['ids']`."""

    def subscripts(path: re.Match[str]) -> str:
        return "".join(f"[{name!r}]" if name in keys else f".{name}" for name in path[0].split(".")[1:])

    return _FIELDS_IN_GUARD.sub(subscripts, guard) if isinstance(guard, str) else guard
