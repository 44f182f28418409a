"""A cache's entries as one file.

The layout is a magic number, one record for each entry, and a checksum of the whole. A record holds the entry's name,
signer and length, and then its stored bytes. Signatures are copied unchanged and checked when an entry is read, so
unpacking does not make an entry trusted. Only `trust=True` signs the entries again, with the target cache's key.
"""

import collections
import contextlib
import dataclasses
import enum
import io
import os
import shutil
import struct
import tempfile
import warnings
from collections.abc import Iterator
from typing import BinaryIO

import xxhash

from graphpickle._format.files import PathLike, atomic_write, clean_path, file_errors
from graphpickle._format.redaction import without_secrets
from graphpickle._format.urls import RemoteFile, as_url
from graphpickle.cache.entry import (
    SAVED,
    DamagedEntry,
    Entry,
    has_signature,
    is_code,
    is_manifest,
    signed_anew,
    unpack_entry,
)
from graphpickle.cache.keys.indexes import merge_indexes
from graphpickle.cache.stores.store import SET_THE_SECRET, Store
from graphpickle.errors import Argument, CacheError, GraphPickleWarning, Phrase

MAGIC = b"GPPACK1\n"

_RECORD = struct.Struct("<32sBQ")  # name, signer, length
_CHECKSUM_BYTES = 16
_COPY_BYTES = 16 << 20


class _Signer(enum.IntEnum):
    """The key with which the packing cache verified an entry. This byte can be forged, so only `trust=True` uses it."""

    UNKNOWN = 0
    OWNER = 1
    SECRET = 2


class _Caveat(enum.Enum):
    """Why an entry was left out or is of limited use. The value completes the warning "N entries are ..."."""

    DAMAGED = "damaged, and left out. `graphpickle cache clear` removes such entries."
    EXPIRED = "expired, and left out. Warm the cache and pack it again."
    OWNERS_CODE = Phrase(
        "compiled code that only this folder's owner key has signed, which another cache leaves out. ",
        f"To carry it, {SET_THE_SECRET} before warming the cache, or unpack with ",
        Argument("trust", True),
        ".",
    )
    FOREIGN_CODE = Phrase(
        "compiled code that no secret has signed, and left out. ",
        f"To carry it, {SET_THE_SECRET} before warming the cache, or, if the pack may run code here, pass ",
        Argument("trust", True),
        ".",
    )
    NOT_SIGNED = Phrase(
        "not signed with this cache's secret, and left out. ",
        "Warm the cache with that secret, or, if the pack may run code here, pass ",
        Argument("trust", True),
        ".",
    )
    DISPLACES = f"left out, so as not to lose signed entries that are here. To combine them, {SET_THE_SECRET}."
    NOT_SHARED = f"compiled code, kept in the local folder only. To send it to the server, {SET_THE_SECRET}."


@dataclasses.dataclass(frozen=True)
class _Packed:
    entry: Entry
    signer: _Signer
    data: bytes


def pack(store: Store, path: PathLike, local_only: bool) -> int:
    """`GraphCache.pack`: write the store's unexpired entries to a file, and return how many."""
    listing = [entry for entry in store.entries(local_only) if not entry.expired]
    # One copy of an entry is enough, but the local and the server's manifest may list different results.
    local = {entry.name for entry in listing if not entry.shared}
    listing = [entry for entry in listing if not (entry.shared and entry.name in local) or is_manifest(entry.kind)]
    # Oldest first, so that unpacking keeps the order of eviction. Manifests follow the results that they list.
    listing = sorted(reversed(listing), key=lambda entry: is_manifest(entry.kind))
    caveats: collections.Counter[_Caveat] = collections.Counter()
    names, checksum = set(), xxhash.xxh3_128(MAGIC)
    with atomic_write(path) as file:
        file.write(MAGIC)
        for listed in listing:
            if (data := store.fetch(listed)) is None:
                continue
            try:
                entry, _ = unpack_entry(listed.name, data)
            except DamagedEntry:
                caveats[_Caveat.DAMAGED] += 1
                continue
            signer = _signer(store, entry, data)
            if signer is _Signer.OWNER and is_code(entry.kind):
                caveats[_Caveat.OWNERS_CODE] += 1
            for piece in (_RECORD.pack(bytes.fromhex(entry.name), signer, len(data)), data):
                checksum.update(piece)
                file.write(piece)
            names.add(entry.name)
        file.write(checksum.digest())
    _warn(caveats)
    return len(names)


def unpack(store: Store, path: PathLike, trust: bool, local_only: bool) -> int:
    """`GraphCache.unpack`: add a pack's entries to the store, and return how many. A damaged pack adds none."""
    named = without_secrets(as_url(path) or str(clean_path(path)))
    if trust and not store.has_secret and (obstacle := store.why_no_owner_key()):
        raise CacheError(f"cannot sign the pack's entries: {obstacle}")
    caveats: collections.Counter[_Caveat] = collections.Counter()
    names = set()
    with _open_seekable(path) as file:
        size = sum({packed.entry.name: len(packed.data) for packed in _read(file, named)}.values())
        if size > store.folder.max_bytes and (local_only or not store.shared):
            problem = f"the pack holds {size:,} bytes, and the cache's max_bytes is {store.folder.max_bytes:,}"
            raise CacheError(problem, remedy="Open the cache with a higher max_bytes.", path=named)
        for packed in _read(file, named):
            entry, data = packed.entry, _signed_for(store, packed, trust)
            if caveat := _objection(store, packed, data) or _add(store, entry, data, local_only):
                caveats[caveat] += 1
                continue
            names.add(entry.name)
            if has_signature(data) and (store.has_secret or not store.is_authentic(entry.kind, data)):
                store.folder.open_to_readers(entry.name)  # It is signed with a secret, which other users may have.
            if store.shared and not local_only and not store.shares(entry.kind):
                caveats[_Caveat.NOT_SHARED] += 1
    _warn(caveats)
    return len(names)


def _signer(store: Store, entry: Entry, data: bytes) -> _Signer:
    if not store.is_authentic(entry.kind, data):
        return _Signer.UNKNOWN
    return _Signer.SECRET if store.has_secret else _Signer.OWNER


def _signed_for(store: Store, packed: _Packed, trust: bool) -> bytes:
    """The entry's bytes as this store should keep them: signed again, unsigned, or unchanged."""
    kind, data = packed.entry.kind, packed.data
    # What `put` stored holds no code, and is often unsigned. Any other entry is signed only if the packer verified it.
    if trust and (packed.signer is not _Signer.UNKNOWN or kind == SAVED) and (key := store.signing_key(kind)):
        return signed_anew(data, key)
    if packed.signer is _Signer.OWNER and not store.is_authentic(kind, data):
        return signed_anew(data, None)  # Another folder's owner key can never be checked here.
    return data


def _objection(store: Store, packed: _Packed, data: bytes) -> _Caveat | None:
    """Why to leave the entry out, or None. A store with no secret accepts signed entries, for readers to check."""
    if packed.entry.expired:
        return _Caveat.EXPIRED
    if store.has_secret and not store.is_authentic(packed.entry.kind, data):
        return _Caveat.NOT_SIGNED
    if is_code(packed.entry.kind) and not has_signature(data):
        return _Caveat.FOREIGN_CODE
    return None


def _add(store: Store, entry: Entry, data: bytes, local_only: bool) -> _Caveat | None:
    """Store one entry, merging a manifest with the existing one. Returns the reason if it is left out."""
    with store.folder.lock(entry.name):
        present = [copy for copy in _copies_here(store, entry, local_only) if copy != data]
        authentic = [store.is_authentic(entry.kind, copy) for copy in [*present, data]]
        if present and is_manifest(entry.kind):
            if any(has_signature(copy) and not known for copy, known in zip([*present, data], authentic, strict=True)):
                return _Caveat.DISPLACES  # The merged manifest could not be signed with that secret.
            if is_code(entry.kind) and not all(authentic):
                return _Caveat.DISPLACES
            body = merge_indexes(*(unpack_entry(entry.name, copy)[1] for copy in [*present, data]))
            data = store.seal(entry.name, entry.kind, entry.key, body, vouch=all(authentic))
        elif any(authentic) and not authentic[-1]:
            return _Caveat.DISPLACES
        store.place(entry.name, entry.kind, data, local_only)
    return None


def _copies_here(store: Store, entry: Entry, local_only: bool) -> Iterator[bytes]:
    """The copies of an entry that the store already has, less those that are damaged, expired or wrongly signed."""
    places = [False, True] if store.shares(entry.kind) and not local_only else [False]
    for shared in places:
        data = store.fetch(dataclasses.replace(entry, shared=shared))
        with contextlib.suppress(DamagedEntry):
            is_live = data is not None and not unpack_entry(entry.name, data)[0].expired
            if data and is_live and (not store.has_secret or store.is_authentic(entry.kind, data)):
                yield data


@contextlib.contextmanager
def _open_seekable(path: PathLike) -> Iterator[BinaryIO]:
    """A pack is read twice, first to check it, so one from a pipe or a URL is copied to a temporary file."""
    url = as_url(path)
    with contextlib.ExitStack() as stack:
        with file_errors("read", url or clean_path(path)):
            file: BinaryIO
            if url:
                file = stack.enter_context(io.BufferedReader(RemoteFile(url)))
            else:
                file = stack.enter_context(open(clean_path(path), "rb"))
            if url or not file.seekable():
                source, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(source, file, _COPY_BYTES)
        yield file


def _read(file: BinaryIO, path: str) -> Iterator[_Packed]:
    with file_errors("read", path):
        end = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
        file.seek(0)
        if file.read(len(MAGIC)) != MAGIC:
            remedy = "Name a file that `graphpickle cache pack` wrote."
            raise CacheError(f"{path!r} is not a pack of cache entries", remedy=remedy, path=path)
        checksum = xxhash.xxh3_128(MAGIC)
        try:
            while file.tell() < end:
                record = file.read(_RECORD.size)
                name, signer, length = _RECORD.unpack(record)
                if length > end - file.tell():
                    raise DamagedEntry("it is cut short")
                data = file.read(length)
                checksum.update(record)
                checksum.update(data)
                yield _Packed(unpack_entry(name.hex(), data)[0], _Signer(signer), data)
            if file.read() != checksum.digest():
                raise DamagedEntry("its checksum does not match")
        except (DamagedEntry, struct.error, ValueError) as error:
            remedy = "Copy it again from its source, or pack it again."
            raise CacheError(f"the pack {path!r} is damaged", remedy=remedy, path=path) from error


def _warn(caveats: collections.Counter[_Caveat]) -> None:
    for caveat, count in caveats.items():
        subject = "1 entry is " if count == 1 else f"{count:,} entries are "
        warnings.warn(GraphPickleWarning(Phrase(subject, caveat.value)), stacklevel=4)
