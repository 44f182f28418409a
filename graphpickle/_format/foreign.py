"""Naming the files that people mistake for payloads."""

from graphpickle._format.files import missing_content
from graphpickle._format.sources import Source
from graphpickle.errors import ForeignPayloadError

_RESAVE = "then save the result with graphpickle."
_OLD_TORCH_SAVE = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # its magic number, pickled

# By kind: what the file is, and the remedy.
_KINDS = {
    "safetensors": ("it is a safetensors file, which holds weights and no graph", "Open it with safetensors."),
    "pt2": ("it is a .pt2 archive from torch.export.save", "Run `graphpickle convert FILE.pt2 FILE.gpk`."),
    "torch.save": ("it is a torch.save file", f"If you trust it, use torch.load, {_RESAVE}"),
    "zip": ("it is a zip archive", "Unpack it first."),
    "pickle": ("it is a pickle", f"If you trust it, open it with pickle or torch's own GraphPickler, {_RESAVE}"),
    "old pickle": ("it looks like a pickle of protocol 0 or 1", f"If you trust it, open it with pickle, {_RESAVE}"),
    "compressed": ("it is a gzip or zstd file", "Decompress it first."),
}


def foreign_error(source: Source) -> ForeignPayloadError:
    head = bytes(source.read(0, 4096))
    kind = _kind_of(head, source)
    unknown = f"it starts with {head[:16]!r}", "Pass what graphpickle.dumps or graphpickle.dump wrote."
    what, remedy = missing_content(head) or _KINDS.get(kind or "", unknown)
    error = ForeignPayloadError(f"this is not a graphpickle payload: {what}", remedy=remedy)
    error.kind = kind
    return error


def _kind_of(head: bytes, source: Source) -> str | None:
    if missing_content(head):
        return "git-lfs" if head.strip() else "empty"
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= source.size:
        return "safetensors"
    if head.startswith(b"PK\x03\x04"):
        directory = head + bytes(source.read(max(0, source.size - 65536), 65536))
        if b"archive_format" in directory or b"serialized_exported_program" in directory:
            return "pt2"
        return "torch.save" if b"data.pkl" in directory else "zip"
    if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        return "torch.save" if _OLD_TORCH_SAVE in head[:32] else "pickle"
    if head[:1] in b"(c]}IVFLN" and bytes(source.read(source.size - 1, 1)) == b".":
        return "old pickle"
    return "compressed" if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")) else None
