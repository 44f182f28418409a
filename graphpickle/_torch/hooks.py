"""The tables in which an nn.Module keeps its hooks."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle


class HookKind(NamedTuple):
    table: str
    register: str  # the method that adds one
    runs_on: str  # "forward", "backward", "state_dict" or "load_state_dict"
    flag_tables: tuple[tuple[str, str], ...] = ()  # a keyword of that method, and the table of the ids that have it


HOOK_KINDS = (
    HookKind(
        "_forward_pre_hooks",
        "register_forward_pre_hook",
        "forward",
        (("with_kwargs", "_forward_pre_hooks_with_kwargs"),),
    ),
    HookKind(
        "_forward_hooks",
        "register_forward_hook",
        "forward",
        (("with_kwargs", "_forward_hooks_with_kwargs"), ("always_call", "_forward_hooks_always_called")),
    ),
    HookKind("_backward_pre_hooks", "register_full_backward_pre_hook", "backward"),
    HookKind("_backward_hooks", "register_full_backward_hook", "backward"),
    HookKind("_state_dict_pre_hooks", "register_state_dict_pre_hook", "state_dict"),
    HookKind("_state_dict_hooks", "register_state_dict_post_hook", "state_dict"),
    HookKind("_load_state_dict_pre_hooks", "register_load_state_dict_pre_hook", "load_state_dict"),
    HookKind("_load_state_dict_post_hooks", "register_load_state_dict_post_hook", "load_state_dict"),
)

HOOK_TABLES = frozenset(
    name for name, value in vars(nn.Module()).items() if type(value) is OrderedDict and "hook" in name
)
"""Every table that is keyed by hook ids, those of flags included. Taken from torch, so that none can be missed."""


class Hook(NamedTuple):
    kind: HookKind
    function: Callable[..., object]
    register: str  # the method that added it
    flags: tuple[str, ...]  # the keywords of that method which were true


def hooks_of(module: nn.Module) -> Iterator[Hook]:
    """Kind by kind, in the order in which they run."""
    state = vars(module)
    for kind in HOOK_KINDS:
        is_older_form = kind.table == "_backward_hooks" and not module._is_full_backward_hook
        register = "register_backward_hook" if is_older_form else kind.register
        for key, function in state[kind.table].items():
            flags = tuple(keyword for keyword, table in kind.flag_tables if key in state[table])
            yield Hook(kind, function, register, flags)


def is_input_check(function: object) -> bool:
    """Whether this is the hook with which ExportedProgram.module() checks its inputs."""
    return getattr(function, "__name__", None) == "_check_input_constraints_pre_hook"


def new_hook_id() -> int:
    """An id that no hook registered later will take."""
    return RemovableHandle(OrderedDict()).id
