"""A module's tensors in source: room for those that the state_dict fills, and the values of the others."""

import base64
import collections
import zlib
from collections.abc import Iterable

import torch

from graphpickle._torch.exotic import sparse_parts
from graphpickle._torch.tensors import classify, is_fake
from graphpickle.tools.source.text import Code, Names, Text, Unwritable

_LONGEST_LITERAL = 32
_LITERAL_DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.bfloat16,
    torch.half,
    torch.float,
    torch.double,
)

_UNPACK = '''
def {name}(text, dtype):
    """The flat tensor whose bytes were compressed with zlib and encoded in base64."""
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype)
'''


class Tensors:
    """Spells the tensors of one module. Those that view one storage are made as views of one variable."""

    def __init__(
        self, text: Text, names: Names, lines: list[str], tensors: Iterable[torch.Tensor], saved: set[int]
    ) -> None:
        self._text, self._names, self._lines, self._saved = text, names, lines, saved
        self.data: list[str] = []
        self.unknown: list[str] = []
        self._storages: dict[int, str] = {}
        self._sharers: dict[torch.UntypedStorage, list[torch.Tensor]] = collections.defaultdict(list)
        for tensor in {id(tensor): tensor for tensor in tensors}.values():
            if classify(tensor) == "dense" and tensor.numel():
                self._sharers[tensor.untyped_storage()].append(tensor)

    def shares_memory(self, tensor: torch.Tensor) -> bool:
        return classify(tensor) == "dense" and len(self._sharers.get(tensor.untyped_storage(), ())) > 1

    def is_saved(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._saved

    def spell(self, tensor: torch.Tensor, path: str) -> str:
        kind, saved = classify(tensor), self.is_saved(tensor)
        if kind not in ("dense", "sparse"):
            raise Unwritable(f"it is a {kind} tensor of type {type(tensor).__name__!a}")
        if not saved and is_fake(tensor):
            self.unknown.append(path)
            return f"constants[{self._text.value(path)}]"
        if kind == "sparse":
            return self._sparse(tensor, saved)
        if self.shares_memory(tensor):
            return self._view(tensor)
        return self._room(tensor) if saved or tensor.is_meta else self._values(tensor)

    def _options(self, tensor: torch.Tensor) -> dict[str, object]:
        return {"dtype": tensor.dtype, **({} if tensor.device.type == "cpu" else {"device": str(tensor.device)})}

    def _room(self, tensor: torch.Tensor) -> str:
        # load_state_dict cannot copy into an expanded tensor.
        if tensor.is_contiguous() or _is_expanded(tensor):
            return self._text.call("torch.empty", tuple(tensor.shape), **self._options(tensor))
        return self._text.call("torch.empty_strided", tuple(tensor.shape), tensor.stride(), **self._options(tensor))

    def _values(self, tensor: torch.Tensor) -> str:
        if not tensor.numel():
            return self._room(tensor)
        tensor = tensor.detach()
        if _is_expanded(tensor):
            kept = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            return self._text.call(f"{self._values(kept)}.expand", tuple(tensor.shape))
        if not tensor.is_contiguous():
            return f"{self._room(tensor)}.copy_({self._values(tensor.contiguous())})"
        if tensor.numel() <= _LONGEST_LITERAL and tensor.dtype in _LITERAL_DTYPES:
            return self._text.call("torch.tensor", tensor.tolist(), **self._options(tensor))
        flat = self._packed(tensor.cpu().resolve_conj().resolve_neg())
        shaped = self._text.call(f"{flat}.view", tuple(tensor.shape))
        return shaped if tensor.device.type == "cpu" else self._text.call(f"{shaped}.to", str(tensor.device))

    def _packed(self, tensor: torch.Tensor) -> str:
        text = self._text
        raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
        encoded = base64.b64encode(zlib.compress(raw.tobytes())).decode()
        name = text.globals.new("DATA")
        rows = "".join(f'    "{encoded[start : start + 112]}"\n' for start in range(0, len(encoded), 112))
        self.data.append(f"{name} = (\n{rows})")
        template = _UNPACK.replace("zlib.", text.module("zlib") + ".").replace("base64.b", text.module("base64") + ".b")
        return text.call(text.helper("unpack", template), Code(name), tensor.dtype)

    def _view(self, tensor: torch.Tensor) -> str:
        storage = tensor.untyped_storage()
        if self.is_saved(tensor) and _is_expanded(tensor):
            raise Unwritable("it is expanded and shares its memory, so that load_state_dict could not fill it")
        if id(storage) not in self._storages:
            name = self._storages[id(storage)] = self._names.new("memory")
            options = {**self._options(tensor), "dtype": torch.uint8}
            if is_fake(tensor) or tensor.is_meta or all(map(self.is_saved, self._sharers[storage])):
                memory = self._text.call("torch.empty", storage.nbytes(), **options)
            else:
                memory = self._values(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
            self._lines.append(f"{name} = {memory}")
        memory = self._storages[id(storage)]
        if spare := storage.nbytes() % tensor.element_size():
            memory += f"[:-{spare}]"
        typed = self._text.call(f"{memory}.view", tensor.dtype)
        view = self._text.call(f"{typed}.as_strided", tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
        if tensor.is_neg():
            raise Unwritable("it is a lazily negated view of memory that it shares")
        return f"{view}.conj()" if tensor.is_conj() else view

    def _sparse(self, tensor: torch.Tensor, saved: bool) -> str:
        parts = [
            Code(
                self._text.call("torch.zeros", tuple(part.shape), **self._options(part))
                if saved
                else self._values(part)
            )
            for part in sparse_parts(tensor)
        ]
        options = {"size": tuple(tensor.shape), "check_invariants": False}
        if tensor.layout == torch.sparse_coo:
            return self._text.call("torch.sparse_coo_tensor", *parts, is_coalesced=tensor.is_coalesced(), **options)
        return self._text.call("torch.sparse_compressed_tensor", *parts, layout=tensor.layout, **options)


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
