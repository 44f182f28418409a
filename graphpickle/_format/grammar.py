"""Which operands each kind of entry takes. A decoder can then rely on its operands being what they claim."""

from typing import NamedTuple

_NONE = type(None)

# Entries whose fields are literal: the types allowed in each field.
LITERAL_TAGS: dict[str, tuple[tuple[type, ...], ...]] = {
    "const": ((int, float, bool, bytes, str, _NONE),),
    "big_int": ((bytes,),),
    **dict.fromkeys(("ellipsis", "fake_mode", "shape_env"), ()),
    **dict.fromkeys(("dtype", "device", "layout", "memory_format", "qscheme", "operator"), ((str,),)),
    **dict.fromkeys(("name", "description"), ((str,), (str,))),
    **dict.fromkeys(("input", "graph", "symbolic", "expression", "hook_id"), ((int,),)),
    "node": ((int,), (int,)),
}

# A kind is a tag, the type of a constant, "tensor" for a row of the tensor tables, or one of these groups.
_GROUPS = {
    "class": "name|description",
    "callable": "name|operator|description|partial|method|closure|module|graph_module|new|record",
    "shell": "module|graph_module",
    "mapping": "dict|ordered_dict",
    "any_tensor": "tensor|sparse|quantized|wrapper|cast|nested|jagged|mkldnn|batched|tracked|uninitialized|external",
}

# One word to an operand. The last may end in ? (optional) or * (any number).
_SIGNATURES = {
    **dict.fromkeys(("tuple", "list", "fixed_list", "set", "frozenset", "union"), "any*"),
    **dict.fromkeys(("dict", "ordered_dict", "fixed_dict"), "any*"),
    "default_dict": "callable|none any*",
    "deque": "int|none any*",
    "slice": "any any any",
    "range": "int|big_int int|big_int int|big_int",
    "size": "int|symbolic*",
    "complex": "float float",
    "bytearray": "bytes",
    "numpy_scalar": "str bytes",
    "numpy_array": "str bytes tuple",
    "generator": "device bytes",
    "enum": "class str|int|big_int",
    "named_tuple": "class any*",
    "record": "class any*",
    "new": "class",
    "state": "new any",
    "attributes": "ordered_dict|any_tensor fixed_dict",
    "partial": "callable tuple dict",
    "method": "callable any",
    "closure": "str shell|set|str|none",
    "weak_reference": "any",
    "generic": "class any*",
    "forward_reference": "str",
    "tensor_type": "int|none*",
    "tree_spec": "str|class|none any tree_spec*",
    "tree": "tree_spec any*",
    "value_range": "expression expression",
    "node_source": "str str str|none str|none int|none node_source*",
    "sparse": "int layout tuple bool tensor tensor tensor?",
    "quantized": "int dtype tuple tuple int tensor float|tensor int|tensor int?",
    "wrapper": "int class dict any tuple tuple",
    "cast": "int class tensor",
    "nested": "int tensor list list list",
    "jagged": "int tensor tensor tensor|none int dict",
    "mkldnn": "int tensor",
    "batched": "any_tensor int int",
    "tracked": "int any_tensor",
    "uninitialized": "bool bool device dtype",
    "external": "str tuple dtype device int",
    "tensor_hooks": "any_tensor tuple tuple",
    "script_object": "str any",
    "module": "class",
    "graph_module": "class str",
    "parametrized": "shell str*",
    "module_state": "shell graph|none fixed_dict|tuple str|mapping|set*",
    "hook_handle": "hook_id ordered_dict|none ordered_dict|none*",
    "codegen": "str any*",
    "triton": "str name|fixed_dict",
    "guards": "bool str*",
    "program": "graph_module record mapping dict list tuple|none mapping list list",
}

# Entries that change their first operand, each at most once.
STATEMENTS = frozenset(("state", "module_state", "parametrized", "attributes", "tensor_hooks"))
STRUCTURE_ONLY = frozenset(
    "graph new state module graph_module module_state parametrized program guards triton".split()
)


class Signature(NamedTuple):
    kinds: tuple[frozenset[str] | None, ...]  # None for any. The last also holds for further operands.
    least: int
    most: float


def _signature(text: str) -> Signature:
    words = text.rstrip("?*").split()
    kinds = tuple(
        None if word == "any" else frozenset("|".join(_GROUPS.get(part, part) for part in word.split("|")).split("|"))
        for word in words
    )
    return Signature(kinds, len(words) - text.endswith(("?", "*")), float("inf") if text.endswith("*") else len(words))


COMPOSITE_TAGS = {tag: _signature(text) for tag, text in _SIGNATURES.items()}
CONSTANT_KINDS = {int: "int", float: "float", bool: "bool", bytes: "bytes", str: "str", _NONE: "none"}
TYPED_TAGS = frozenset(tag for tag, text in _SIGNATURES.items() if text != "any*")
