"""Naming the files that people mistake for payloads."""

from graphpickle._format.sources import Source
from graphpickle.errors import ForeignPayloadError

_RESAVE = "then save the result with graphpickle"


def foreign_error(source: Source) -> ForeignPayloadError:
    return ForeignPayloadError(f"this is not a graphpickle payload: {_describe(source)}.")


def _describe(source: Source) -> str:
    head = bytes(source.read(0, 4096))
    if not head:
        return "it is empty. Save it again, or check the copy or download that made it"
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Run `git lfs pull` to fetch the real file"
    if head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= source.size:
        return "it is a safetensors file, which holds weights and no graph. Open it with safetensors"
    if head.startswith(b"PK\x03\x04"):
        directory = head + bytes(source.read(max(0, source.size - 65536), 65536))
        if b"archive_format" in directory or b"serialized_exported_program" in directory:
            return f"it is a .pt2 archive from torch.export.save. If you trust it, use torch.export.load, {_RESAVE}"
        if b"data.pkl" in directory:
            return f"it is a torch.save file. If you trust it, use torch.load, {_RESAVE}"
        return "it is a zip archive. Unpack it first"
    if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        if b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19" in head[:32]:  # the old format's magic number
            return f"it is a torch.save file. If you trust it, use torch.load, {_RESAVE}"
        return f"it is a pickle. If you trust it, open it with pickle or torch's own GraphPickler, {_RESAVE}"
    if head[:1] in b"(c]}IVFLN" and bytes(source.read(source.size - 1, 1)) == b".":
        return f"it looks like a pickle of protocol 0 or 1. If you trust it, open it with pickle, {_RESAVE}"
    if head.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):
        return "it is a gzip or zstd file. Decompress it first"
    return f"it starts with {head[:16]!r}. Pass what graphpickle.dumps or graphpickle.dump wrote"
