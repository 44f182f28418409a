"""Checks of the graph tables. FX turns a graph into source and executes it, so no field may be able to become code."""

import collections
import functools
import inspect
import itertools
import operator
from typing import Any, NamedTuple, cast

from graphpickle._format import schema, text
from graphpickle._format.schema import InArguments, Operand
from graphpickle._format.tables import NODE_OPS, Call, Graph, Tables
from graphpickle._format.validate.values import require_indices, require_operand
from graphpickle.errors import InvalidPayloadError

NAMELESS_TARGETS = ("made_target", "compiled_region", "registered", "reduced")
_ANNOTATION_LEAVES = frozenset(("name", "ellipsis", "const", "enum"))

# Names that generated code uses, and that a parameter would hide: always, or if the graph holds such a constant.
_ALWAYS_USED = frozenset(("torch", "pytree", "fx_pytree"))
_ANY_CODE = "<code>"  # among the names that an argument uses: its own class prints it
_TYPE_NAMES = {
    "numpy_array": "numpy.ndarray",
    "numpy_view": "numpy.ndarray",
    "mesh": "DeviceMesh",
    "group": "ProcessGroup",
    "default_dict": "defaultdict",
    "ordered_dict": "OrderedDict",
    "generator": "torch.Generator",
    "partial": "functools.partial",
}
_PATH_OPS = ("get_attr", "call_module")
_USED_BY_PATHS = frozenset(("self", "getattr"))


class _Argument(NamedTuple):
    inputs: frozenset[int]
    names: frozenset[str]  # the global names that its printed form uses


_PLAIN = _Argument(frozenset(), frozenset())


class GraphValidator:
    """Checks each call and each argument once, however many nodes share it."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._arguments: dict[Operand, _Argument] = {}
        self._annotations: set[Operand] = set()
        self._names_used_by: dict[Any, frozenset[str]] = {}

    @functools.cached_property
    def _arities(self) -> list[int]:
        return [call.arity for call in self._tables.calls]

    def validate(self, graph: Graph, end: int) -> None:
        """`end` is the position of the graph's own entry: everything that it refers to comes earlier."""
        if len(graph.names) != len(graph.calls):
            raise InvalidPayloadError("the node columns differ in length")
        self.validate_text(graph, end)
        self._validate_inputs(graph)

    def validate_text(self, graph: Graph, end: int) -> None:
        """All that reaches the generated code. A save checks this much, since it numbers the inputs itself."""
        tables, distinct = self._tables, list(dict.fromkeys(graph.calls))
        require_indices(distinct, len(tables.calls), "a call")
        _validate_names(graph.names)
        new = {index: tables.calls[index] for index in distinct if index not in self._names_used_by}
        # Each call of a child has a path of its own. Joined, they are a path only if each of them is.
        paths = [call.target for call in new.values() if call.op in _PATH_OPS]
        has_sound_paths = set(map(type, paths)) == {str} and text.is_attribute_path(".".join(cast(list[str], paths)))
        for index, call in new.items():
            try:
                rest = (call.op, call[2:])
                if (names := self._names_used_by.get(rest)) is None:
                    names = self._names_used_by[rest] = self._validate_arguments(call, end)
                if not (has_sound_paths and call.op in _PATH_OPS):
                    names |= self._validate_target(call, end)
            except InvalidPayloadError as error:
                error.where = f"[{graph.names[graph.calls.index(index)]!r}]{error.where}"
                raise
            self._names_used_by[index] = names
        require_operand(tables, graph.codegen, end)
        self._validate_signature(graph, distinct, set().union(*map(self._names_used_by.__getitem__, distinct)))

    def _validate_arguments(self, call: Call, end: int) -> frozenset[str]:
        tables = self._tables
        for operand in (call.args, call.kwargs, call.annotation, call.public_form):
            require_operand(tables, operand, end)
        if call.op not in NODE_OPS or tables.tag(call.args) != "tuple" or tables.tag(call.kwargs) != "fixed_dict":
            raise InvalidPayloadError("a node is malformed")
        if call.stars not in ((0, 1, 2) if call.op == "placeholder" else (0,)) or type(call.wrapped) is not bool:
            raise InvalidPayloadError("a node is malformed")
        for key in tables.items(call.kwargs)[::2]:
            if not (text.is_identifier(key) or key == "from"):  # aten.random_ has a keyword of that name
                raise InvalidPayloadError(f"the keyword {key!r} is not an identifier", ".kwargs")
        args, kwargs = self._argument_at(".args", call.args), self._argument_at(".kwargs", call.kwargs)
        if call.op == "placeholder" and _ANY_CODE in args.names:  # a default is evaluated as the code is generated
            raise InvalidPayloadError("this object cannot be a parameter's default; pass it in each call", ".args[0]")
        inputs = args.inputs | kwargs.inputs
        if type(call.arity) is not int or len(inputs) != call.arity or max(inputs, default=-1) != call.arity - 1:
            raise InvalidPayloadError("a node's inputs do not match its arguments")
        if call.public_form is not None and tables.tag(call.public_form) != "graph":
            raise InvalidPayloadError("a call's public form is not a graph")
        self._validate_annotation(call.annotation)
        return args.names | kwargs.names | (_USED_BY_PATHS if call.op in _PATH_OPS else frozenset())

    def _validate_target(self, call: Call, end: int) -> frozenset[str]:
        """Returns the global names that the printed target uses."""
        tables, target = self._tables, call.target
        require_operand(tables, target, end)
        if call.op == "call_function":
            if tables.tag(target) in NAMELESS_TARGETS:
                return frozenset()
            if tables.tag(target) not in ("name", "operator"):
                raise InvalidPayloadError("the target is not a function, a class or an operator", ".target")
            *module, path = tables.items(target)
            return frozenset([path] if module == ["builtins"] else [])
        if call.op in _PATH_OPS:
            if not (isinstance(target, str) and text.is_attribute_path(target)):
                raise InvalidPayloadError(f"FX cannot write the path {target!r} into code faithfully", ".target")
            return frozenset()
        count = len(tables.items(call.args))
        if call.op == "placeholder":
            valid = (target is None or text.is_identifier(target)) and count <= 1 and not call.arity
        elif call.op == "call_method":
            valid = text.is_identifier(target) and count >= 1
        else:
            valid = type(target) is str and text.is_identifier(target) and count == 1
        if not valid:
            raise InvalidPayloadError(f"{target!r} with {count} arguments is not a valid {call.op}", ".target")
        return frozenset()

    def _argument_at(self, step: str, operand: Operand) -> _Argument:
        try:
            return self._argument(operand)
        except InvalidPayloadError as error:
            error.where = step + error.where
            raise

    def _type_name(self, view: schema.RowView) -> str:
        """That of the user's value, where the row tells it."""
        if isinstance(view, schema.Instance | schema.Wrapper | schema.Cast):
            return ".".join(self._tables.items(view.cls))
        if isinstance(view, schema.Registered | schema.ScriptObject | schema.FakeObject):
            return str(view.class_name)
        if isinstance(view, schema.Reduced):
            return f"result of {'.'.join(self._tables.items(view.function))}"
        if isinstance(view, schema.BuiltTensor):
            return f"{view.tag} tensor"
        return _TYPE_NAMES.get(view.tag, view.tag.replace("_", " "))

    def _argument(self, operand: Operand) -> _Argument:
        if type(operand) is not int:
            return _PLAIN
        if operand not in self._arguments:
            self._arguments[operand] = self._new_argument(operand)
        return self._arguments[operand]

    def _new_argument(self, operand: int) -> _Argument:
        view = self._tables.view(operand)
        if view is None:  # a tensor
            return _PLAIN
        if isinstance(view, schema.Input):
            return _Argument(frozenset([view.slot]), frozenset())
        names = {view.printed_with} if view.printed_with else set()
        if isinstance(view, schema.Const) and type(view.value) is float:
            names = {repr(abs(view.value))} & {"inf", "nan"}
        if isinstance(view, schema.Printed):
            names = {_ANY_CODE}
        if view.in_arguments is InArguments.LEAF:
            return _Argument(frozenset(), frozenset(names))
        if view.in_arguments is InArguments.REFUSED:
            raise InvalidPayloadError(
                f"FX cannot write a {self._type_name(view):.200} into code; "
                "hold it as an attribute of the module, and read it with a get_attr node"
            )
        items = self._tables.items(operand)
        parts: list[_Argument] = []
        try:
            parts.extend(map(self._argument, items))
        except InvalidPayloadError as error:
            error.where = self._step(view, items, len(parts)) + error.where
            raise
        inputs = frozenset().union(*[part.inputs for part in parts])
        as_key = isinstance(view, schema.Mapping) and any(part.inputs for part in parts[::2])
        if as_key or (inputs and view.in_arguments is InArguments.OPAQUE):
            raise InvalidPayloadError(f"FX does not follow a node that is a key, or inside a {view.tag}")
        return _Argument(inputs, frozenset(names.union(*(part.names for part in parts))))

    def _step(self, view: schema.RowView, items: schema.Row, index: int) -> str:
        if isinstance(view, schema.Mapping):
            return f"[{self._tables.constant(items[index & ~1])!r:.100}]"
        return f"[{index}]" if isinstance(view, schema.Sequence) else ""

    def _validate_annotation(self, operand: Operand) -> None:
        if operand is None or operand in self._annotations:
            return
        tag, items = self._tables.tag(operand), self._tables.items(operand)
        if tag in ("generic", "union", "tensor_type", "forward_reference", "tuple", "list"):
            literal = tag == "generic" and self._tables.items(items[0]) == ("typing", "Literal")
            for item in items:
                if not (literal and type(item) is str):
                    self._validate_annotation(item)
        elif not (text.is_annotation(operand) if tag is None else tag in _ANNOTATION_LEAVES):
            raise InvalidPayloadError("the annotation is not a tree of types and plain names", ".type")
        elif tag == "const" and type(items[0]) is str:
            self._validate_annotation(items[0])
        self._annotations.add(operand)

    def _validate_inputs(self, graph: Graph) -> None:
        counts = list(map(self._arities.__getitem__, graph.calls))
        if sum(counts) != len(graph.inputs):
            raise InvalidPayloadError("the nodes' inputs do not match their arguments")
        distances = set(graph.inputs)
        # Only the first nodes can reach back too far.
        first = counts[: max(distances, default=0)]
        positions = itertools.chain.from_iterable(map(itertools.repeat, itertools.count(), first))
        if min(distances, default=1) < 1 or not all(map(operator.le, graph.inputs, positions)):
            raise InvalidPayloadError("a node uses a value that is not defined before it")

    def _validate_signature(self, graph: Graph, distinct: list[int], used: set[str]) -> None:
        calls = self._tables.calls
        kinds = {index for index in distinct if calls[index].op == "placeholder"}
        positions = itertools.compress(itertools.count(), map(kinds.__contains__, graph.calls))
        placeholders = [(graph.names[position], calls[graph.calls[position]]) for position in positions]
        parameters = [(call.target or name, call.stars, self._tables.items(call.args)) for name, call in placeholders]
        hidden = _ALWAYS_USED | used
        if graph.codegen is not None:
            hidden |= self._validate_codegen(graph.codegen, parameters, hidden)
            if schema.Codegen(self._tables.values[graph.codegen]).kind == "export":
                self._validate_raw_outputs(graph)
        # FX takes a first parameter named self for the module. Any other node of that name would replace the module.
        takes_self = bool(placeholders) and parameters[0][:2] == ("self", 0)
        if "self" in hidden and "self" in graph.names and not (takes_self and placeholders[0][0] == "self"):
            raise InvalidPayloadError("the name hides the module in the generated code; rename the node", "['self']")
        _validate_parameters(parameters, hidden, plain=graph.codegen is None)

    def _validate_codegen(self, operand: int, parameters: list[Any], hidden: frozenset[str]) -> frozenset[str]:
        tables = self._tables
        codegen = tables.view_as(operand, schema.Codegen)
        if codegen is None or len(codegen.parts) != schema.Codegen.PART_COUNTS.get(codegen.kind):
            raise InvalidPayloadError("a graph's code generator is malformed")
        # These generators cut a parameter's text at ':', '=' and '#', even inside a string.
        for name, _, default in parameters:
            if any(set(string) & set(":=#") for item in default for string in self._strings(item)):
                raise InvalidPayloadError("FX cannot write this default into flattening code", f"[{name!r}].args[0]")
        if codegen.kind != "boxed":
            for names in codegen.name_lists:
                if tables.tag(names) != "tuple" or not all(type(name) is str for name in tables.items(names)):
                    raise InvalidPayloadError("the code generator's argument names are malformed")
                starred = [(name.lstrip("*"), len(name) - len(name.lstrip("*")), ()) for name in tables.items(names)]
                _validate_parameters(starred, hidden, plain=True)
            validate_keyword_keys(tables, codegen.in_spec)
        return frozenset(["self"] if codegen.kind != "boxed" else ["iter", "next", "args_list", "args_iter"])

    def _validate_raw_outputs(self, graph: Graph) -> None:
        """The export generator prints its outputs with str()."""
        tables = self._tables
        for call in (tables.calls[index] for index in set(graph.calls) if tables.calls[index].op == "output"):
            (outputs,) = tables.items(call.args)
            if tables.tag(outputs) not in ("tuple", "fixed_list") or not all(
                tables.tag(item) == "input" or isinstance(tables.constant(item), int | float | None)
                for item in tables.items(outputs)
            ):
                raise InvalidPayloadError("FX cannot write these outputs into the code of an exported function")

    def _strings(self, operand: Operand) -> list[str]:
        tag, items = self._tables.tag(operand), self._tables.items(operand)
        view = self._tables.view(operand)
        if view and view.in_arguments in (InArguments.CONTAINER, InArguments.OPAQUE):
            return [string for item in items for string in self._strings(item)]
        if tag in (None, "const"):
            return [str(self._tables.constant(operand))]
        return [] if tag in ("dtype", "layout", "memory_format", "ellipsis", "big_int") else [":"]


def validate_keyword_keys(tables: Tables, in_spec: Operand) -> None:
    """FX quotes the keys of an (args, kwargs) spec without escaping them."""
    spec = tables.view_as(in_spec, schema.TreeSpec)
    if spec is None:
        raise InvalidPayloadError("the input specification is not a tree specification")
    children = [child for operand in spec.children if (child := tables.view_as(operand, schema.TreeSpec))]
    if [tables.constant(child.type) for child in children] == ["tuple", "dict"]:
        context = children[1].context
        keys = [tables.constant(key) for key in tables.items(context)] if tables.tag(context) == "list" else []
        if tables.tag(context) != "list" or not all(type(key) is int or text.is_quotable(key, "'") for key in keys):
            raise InvalidPayloadError("FX cannot write the keys of the keyword inputs into code faithfully")


def _validate_names(names: list[str]) -> None:
    plain = "".join(names).isascii() and all(map(str.isidentifier, names)) and text.KEYWORDS.isdisjoint(names)
    if not plain and not all(map(text.is_identifier, names)):
        name = next(itertools.filterfalse(text.is_identifier, names))
        raise InvalidPayloadError("a node's name must be an identifier; rename the node", f"[{name!r}]")
    if len(set(names)) != len(names):
        ((name, _),) = collections.Counter(names).most_common(1)
        raise InvalidPayloadError("two nodes have this name; rename one", f"[{name!r}]")


def _validate_parameters(parameters: list[Any], hidden: frozenset[str], *, plain: bool) -> None:
    """Each parameter is (name, stars, default), the default being an empty tuple where there is none."""
    seen = set()
    for position, (name, stars, _) in enumerate(parameters):
        if name == "self" and not position and not stars:
            continue
        if name in seen or name in hidden or name == "self" or stars > 2 or not text.is_identifier(name):
            raise InvalidPayloadError(f"the parameter {name!r} is no identifier, or hides a name that the code uses")
        seen.add(name)
    if plain and any(stars or default for _, stars, default in parameters):
        kinds = inspect.Parameter
        plain_kind: Any = kinds.POSITIONAL_OR_KEYWORD
        signature = []
        try:
            for name, stars, default in parameters:
                kind = (plain_kind, kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)[stars]
                signature.append(kinds(name, kind, default=default or kinds.empty))
                plain_kind = kinds.KEYWORD_ONLY if stars else plain_kind
            inspect.Signature(signature)
        except ValueError as error:
            raise InvalidPayloadError(f"the placeholders do not form a signature ({error})") from None
