"""The hook tables of modules, and the handles that remove hooks from them."""

import collections
from typing import Any

from torch.utils.hooks import RemovableHandle

from graphpickle._codec.decoder import Decoder, expect
from graphpickle._codec.encoder import Encoder
from graphpickle._codec.registry import Codecs
from graphpickle._format.schema import Operand
from graphpickle._torch.hooks import new_hook_id

codecs = Codecs()


class HookIds(dict[int, int]):
    def __init__(self, _: Encoder) -> None:
        super().__init__()


def _hook_id(encoder: Encoder, number: int) -> int:
    """Hook ids count up through a process, so they are numbered anew in a payload, and again when it loads."""
    ids = encoder.part(HookIds)
    return encoder.intern(("hook_id", ids.setdefault(number, len(ids))))


def encode_hooks(encoder: Encoder, hooks: dict[int, Any]) -> int:
    def entry() -> tuple[Any, ...]:
        pairs = zip(hooks, encoder.items(hooks.values(), lambda index: f"[{list(hooks)[index]}]"), strict=True)
        return "ordered_dict", *[part for key, hook in pairs for part in (_hook_id(encoder, key), hook)]

    return encoder.shared(hooks, entry)


codecs.decodes("hook_id")(lambda _, number: new_hook_id())


@codecs.encodes(RemovableHandle)
def _encode_handle(encoder: Encoder, handle: RemovableHandle) -> Operand:
    tables = [reference() for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)]
    operands = [encode_hooks(encoder, table) if table else None for table in tables]
    return encoder.shared(handle, lambda: ("hook_handle", _hook_id(encoder, handle.id), *operands))


@codecs.decodes("hook_handle")
def _decode_handle(_: Decoder, number: int, *tables: Any) -> RemovableHandle:
    extra: list[Any]
    hooks: Any
    hooks, *extra = [collections.OrderedDict() if table is None else table for table in tables]
    handle = RemovableHandle(hooks, extra_dict=extra)
    handle.id = expect(number, int, "a hook's id")
    return handle
