"""The regions that a flat graph opens and closes with pairs of calls: autocast, grad mode, inference mode and vmap."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, cast

from torch import fx
from torch.fx.node import Argument

from graphpickle._targets.names import stable_name

_OPENERS = {"_enter_autocast": "autocast", "_enter_inference_mode": "inference", "_vmap_increment_nesting": "vmap"}
_CLOSERS = {"_exit_autocast": "autocast", "_exit_inference_mode": "inference", "_vmap_decrement_nesting": "vmap"}


@dataclasses.dataclass(eq=False)
class Region:
    kind: str
    opener: fx.Node
    body: list["fx.Node | Region"]
    closer: fx.Node


Step = fx.Node | Region


def torch_function(step: Step) -> str:
    """The last part of the name of the torch function that a node calls. Its module varies between versions."""
    if isinstance(step, Region) or step.op != "call_function":
        return ""
    name = stable_name(step.target)
    return name.rpartition(".")[2] if name.startswith("torch.") and not name.startswith("torch.ops.") else ""


def nodes_of(step: Step) -> Iterator[fx.Node]:
    if isinstance(step, fx.Node):
        yield step
        return
    yield step.opener
    for inner in step.body:
        yield from nodes_of(inner)
    yield step.closer


def structure(nodes: list[fx.Node]) -> list[Step]:
    """Group nodes into regions. Calls that do not pair up and nest as blocks do stay as they are."""
    steps: list[Step] = []
    opened: list[tuple[str, int]] = []
    for node in nodes:
        function = torch_function(node)
        if function in _OPENERS:
            opened.append((_OPENERS[function], len(steps)))
        elif function in _CLOSERS and opened:
            kind, start = opened.pop()
            opener, *body = steps[start:]
            region = Region(kind, cast(fx.Node, opener), body, node)
            if kind != _CLOSERS[function] or not _is_paired(region):
                opened.clear()  # What is open may end inside another region.
            elif kind != "vmap" or _is_whole_vmap(region):
                steps[start:] = [region]
                continue
        steps.append(node)
    switches = [node for node in nodes if torch_function(node) == "set_grad_enabled"]
    return _with_grad_regions(steps, _grad_pairs(switches, _parents(steps, None)))


def batched_inputs(region: Region) -> list[fx.Node]:
    return [step for step in region.body if isinstance(step, fx.Node) and torch_function(step) == "_add_batch_dim"]


def batched_outputs(region: Region) -> list[fx.Node]:
    return [step for step in region.body if isinstance(step, fx.Node) and torch_function(step) == "_remove_batch_dim"]


class Crossing(NamedTuple):
    """A value that enters or leaves a vmap region."""

    value: Argument
    dim: Argument  # where the batch is, outside the region


def entering(node: fx.Node) -> Crossing:
    value, dim, *_ = node.args
    return Crossing(value, dim)


def leaving(node: fx.Node) -> Crossing:
    value, _level, _batch_size, dim = node.args
    return Crossing(value, dim)


def randomness_of(vmap: Region) -> Argument:
    _batch_size, randomness = vmap.opener.args
    return randomness


def is_made_by_vmap(step: Step, following: Step | None) -> bool:
    """Whether this is the call that torch.vmap makes by itself before it opens its region."""
    opens_vmap = isinstance(following, Region) and following.kind == "vmap"
    return opens_vmap and torch_function(step) == "lazy_load_decompositions"


def _is_paired(region: Region) -> bool:
    handle_users = [] if region.kind == "vmap" else [region.closer]
    return list(region.opener.users) == handle_users and not region.closer.users


def _is_whole_vmap(region: Region) -> bool:
    """Whether the region can be a function: values enter it from outside, and leave it only by losing the batch."""
    inside = set(nodes_of(region))
    entries, exits = batched_inputs(region), batched_outputs(region)
    levels = {node.args[2] for node in entries if len(node.args) == 3}
    levels |= {node.args[1] for node in exits if len(node.args) == 4}
    return (
        bool(entries and exits)
        and len(levels) == 1
        and not any(node.kwargs for node in (region.opener, *entries, *exits))
        and not any(source in inside for node in entries for source in node.all_input_nodes)
        and not any(user in inside for node in exits for user in node.users)
        and all(user in inside for node in inside.difference(exits) for user in node.users)
        and not any(
            torch_function(step) in ("_vmap_increment_nesting", "_vmap_decrement_nesting") for step in region.body
        )
    )


def _parents(steps: list[Step], parent: Region | None) -> dict[Step, Region | None]:
    found: dict[Step, Region | None] = dict.fromkeys(steps, parent)
    for step in steps:
        if isinstance(step, Region):
            found.update(_parents(step.body, step))
    return found


def _grad_pairs(switches: list[fx.Node], parents: dict[Step, Region | None]) -> dict[fx.Node, fx.Node]:
    """Each switch of grad mode that the next one undoes, with that next one."""
    pairs = {}
    for first, second in zip(switches[::2], switches[1::2], strict=False):
        modes = (*first.args, *second.args)
        is_block = modes in ((False, True), (True, False)) and not (first.users or second.users)
        # A block returns to the mode from before it, so all blocks must agree on what that is.
        if not is_block or first.args != switches[0].args or parents[first] is not parents[second]:
            break
        pairs[first] = second
    return pairs


def _with_grad_regions(steps: list[Step], pairs: dict[fx.Node, fx.Node]) -> list[Step]:
    result: list[Step] = []
    remaining = iter(steps)
    for step in remaining:
        if isinstance(step, Region):
            step.body = _with_grad_regions(step.body, pairs)
        elif step in pairs:
            body = []
            while (inner := next(remaining)) is not pairs[step]:
                body.append(inner)
            step = Region("grad", step, body, pairs[step])
        result.append(step)
    return result
