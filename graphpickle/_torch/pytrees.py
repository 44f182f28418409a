"""Tree specifications, and the types that this process has registered for them."""

import collections
from typing import Any

from torch.utils import _pytree as pytree

TreeSpec = pytree.TreeSpec
MappingKey = pytree.MappingKey
SequenceKey = pytree.SequenceKey
flatten = pytree.tree_flatten
unflatten = pytree.tree_unflatten
leaves_with_paths = pytree.tree_leaves_with_path
path_text = pytree.keystr

# Named by a word, since the "type" of a named tuple is a function that executes code, and no payload may name it.
BUILTIN_NODE_TYPES: dict[str, Any] = {
    "tuple": tuple,
    "list": list,
    "dict": dict,
    "named_tuple": collections.namedtuple,
    "ordered_dict": collections.OrderedDict,
    "default_dict": collections.defaultdict,
    "deque": collections.deque,
}


def registered_types() -> list[type]:
    registered = {*pytree.SUPPORTED_NODES, *pytree.SUPPORTED_SERIALIZED_TYPES}
    return [kind for kind in registered if isinstance(kind, type)]


def is_registered(kind: type) -> bool:
    return kind in pytree.SUPPORTED_NODES


def spec_parts(spec: Any) -> tuple[Any, Any, list[Any]]:
    """The type (None for a leaf), the context and the children."""
    return spec.type, spec.context, spec.children()


def make_spec(kind: Any, context: Any, children: list[Any]) -> Any:
    return pytree.treespec_leaf() if kind is None else TreeSpec(kind, context, children)


def flatten_once(value: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(value, is_leaf=lambda item: item is not value)
