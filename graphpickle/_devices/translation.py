"""Putting a rule's nodes in the place of a decoded node.

The rule runs on proxies of the node's inputs. Each of its results is given the saved strides, and takes over the users,
the name and the metadata of the node, or of the `getitem` that picked that result. What nothing uses is erased again.
"""

import operator
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import fx
from torch.fx.node import Argument

from graphpickle._devices.examples import EXAMPLE_KEYS, Recorded
from graphpickle._devices.rules.building import Builder, LaidOut, Result, Translate, aten
from graphpickle._devices.strides import with_saved_strides
from graphpickle._devices.torch_private import fake_results, operators

# Metadata about a node's own value. The rest says where it came from, which holds for its translation too.
_OF_THE_VALUE = frozenset((*EXAMPLE_KEYS, "tensor_meta", "unbacked_bindings", "eager_input_vals", "original_aten"))


class Translation:
    """`examples` has what was saved of the node, its inputs and its users, and gains the nodes that replace them."""

    def __init__(self, node: fx.Node, examples: dict[fx.Node, Recorded], destination: str) -> None:
        self._node, self._examples = node, examples
        self._builder = Builder(node, examples, destination)
        self._heirs: dict[fx.Node, fx.Node] = {}  # by new node: the one whose name and metadata it takes
        self._replaced: list[fx.Node] = []

    def apply(self, translate: Translate, schema: operators.Overload | None) -> int:
        """Returns how many nodes the rule made. It gets its arguments as `schema` orders them, or else as they are."""
        node, builder = self._node, self._builder
        proxies: Any = fx.map_arg((node.args, node.kwargs), builder.proxy)  # type: ignore[arg-type]
        args, kwargs = proxies
        if schema is not None:
            positional, kwargs = operators.bind(schema, args, kwargs)
            args = positional.values()
        with node.graph.inserting_before(node):
            result = translate(*args, **kwargs)
            if result is not NotImplemented:
                result = self._unpacked(result, schema)
                self._replace(node, result)
        self._tidy(result)
        return len(builder.made)

    def _unpacked(self, result: Result, schema: operators.Overload | None) -> Result:
        """A rule may return one proxy for several results."""
        recorded = self._examples.get(self._node)
        count = operators.result_count(schema) if schema else 1
        if isinstance(recorded, tuple):
            count = len(recorded)
        if count > 1 and isinstance(result, fx.Proxy):
            return [
                self._builder.create_proxy("call_function", operator.getitem, (result, i), {}) for i in range(count)
            ]
        return result

    def _replace(self, old: fx.Node, result: Result) -> None:
        if _is_sequence(result):
            for user in list(old.users):
                if (index := _index_taken(user, old)) is not None:
                    self._replace(user, result[index])
        if old.users:
            new = self._finished(result, self._examples.get(old))
            if isinstance(new, fx.Node):
                is_taken = new in self._heirs or new not in self._builder.made
                if is_taken and isinstance(old.meta.get("val"), torch.Tensor):  # a program finds its outputs by name
                    new = aten.alias.default(self._builder.proxy(new)).node
                if new in self._builder.made and new not in self._heirs:
                    self._heirs[new], self._examples[new] = old, self._examples.get(old)
            for user in list(old.users):
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda used: new if used is old else used)
        self._replaced.append(old)

    def _finished(self, result: Result, example: Recorded) -> Argument:
        if not _is_sequence(result):
            return self._builder.create_arg(with_saved_strides(result, example))
        examples = example if isinstance(example, tuple) else (None,) * len(result)
        return tuple(self._finished(item, saved) for item, saved in zip(result, examples, strict=True))

    def _tidy(self, result: Result) -> None:
        graph, made = self._node.graph, self._builder.made
        for old in self._replaced:
            graph.erase_node(old)
        # The first result is computed even if unused, as the original was: batch norm updates statistics on the way.
        first = _first_node(result)
        unused = set()
        for new in reversed(made):
            if not (new.users or new is first or _has_effect(new)):
                graph.erase_node(new)
                unused.add(new)
        origin = {key: value for key, value in self._node.meta.items() if key not in _OF_THE_VALUE}
        origin.pop("is_wrapped", None)
        for new in (new for new in made if new not in unused):
            new.meta.update(origin)
            for key in EXAMPLE_KEYS:
                if any(key in old.meta for old in self._replaced):
                    _add_example(new, key)
            if new in self._heirs:
                _inherit(new, self._heirs[new])


def _is_sequence(result: Result) -> TypeGuard[Sequence[Result]]:
    return isinstance(result, tuple | list)


def _first_node(result: Result) -> fx.Node | None:
    if _is_sequence(result):
        return _first_node(result[0]) if result else None
    value = result.value if isinstance(result, LaidOut) else result
    return value.node if isinstance(value, fx.Proxy) else None


def _index_taken(user: fx.Node, node: fx.Node) -> int | None:
    if user.target is not operator.getitem:
        return None
    sequence, index = user.args
    return index if sequence is node and type(index) is int else None


def _has_effect(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    in_place = name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "itruediv") or "out" in node.kwargs
    return in_place or "assert" in name or operators.mutates(node.target)


def _add_example(node: fx.Node, key: str) -> None:
    if not all(key in used.meta for used in node.all_input_nodes):
        return
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda used: used.meta[key])
    if node.target is operator.getitem and isinstance(args[0], tuple | list):
        node.meta[key] = operator.getitem(*args)  # type: ignore[call-overload]
        return
    function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    try:
        node.meta[key] = fake_results.fake_result(function, args, kwargs)
    except (RuntimeError, TypeError):  # No fake kernel, or a size that depends on data. The graph itself is whole.
        return


def _inherit(new: fx.Node, old: fx.Node) -> None:
    """The old example is kept where it fits, since those of later views share its storage."""
    new.name = old.name
    computed = {key: new.meta[key] for key in EXAMPLE_KEYS if key in new.meta}
    new.meta.update({key: value for key, value in old.meta.items() if key not in ("is_wrapped", "eager_input_vals")})
    for key, value in computed.items():
        if isinstance(value, torch.Tensor) and not _fits(value, old.meta.get(key)):
            new.meta[key] = value
            if "tensor_meta" in new.meta:
                new.meta["tensor_meta"] = fake_results.describe_tensor(value)


def _fits(new: torch.Tensor, old: object) -> bool:
    if not (isinstance(old, torch.Tensor) and (new.dtype, new.dim(), new.device) == (old.dtype, old.dim(), old.device)):
        return False
    return all(a == b for a, b in zip(new.shape, old.shape, strict=True) if type(a) is type(b) is int)
