"""The bytes of one cache entry: a checksum, a signature, a header and a body.

An entry is a value that a user `put`, the result of an export or a compilation, or a manifest. As in ccache, a manifest
lists what the stored results of one function depend on, and so leads to their names.
"""

import dataclasses
import hashlib
import hmac
import struct
import time

import msgpack
import xxhash

MAGIC = b"GPCACHE1"
SAVED = "graph"
"""The kind of the entries that `put` writes. Only these can be overwritten with another value."""
LABEL_LENGTH = 200
HEAD_BYTES = 2048
"""Reading this much of an entry is enough to get its whole header."""

_PREFIX = struct.Struct("<8s16s32sH")  # magic, checksum, signature, length of the header
_UNSIGNED = bytes(32)


class DamagedEntry(Exception):
    """The bytes are not the entry that was asked for."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """One copy of a cache entry, as `GraphCache.entries` lists it. Times are seconds since the epoch.

    Attributes:
        name: The hash that the entry is stored under.
        kind: "graph" for what `put` stored, "damaged" for an unreadable entry, or else what the cache keeps in it.
        key: A label for people: the start of a string key, or the name of the model.
        size: Its length in bytes.
        created: When it was written.
        expires: When it becomes a miss, or None for never.
        last_used: When it was last read or written. None for a copy on a server.
        shared: Whether this copy is on the server, and not in the local folder.
    """

    name: str
    kind: str
    key: str
    size: int
    created: float
    expires: float | None
    last_used: float | None = None
    shared: bool = False

    @property
    def expired(self) -> bool:
        """Whether the time in `expires` has passed."""
        return self.expires is not None and self.expires <= time.time()


def is_code(kind: str) -> bool:
    """Whether loading such an entry can run code, so that it must be signed. That includes its manifest."""
    return kind.startswith("compiled")


def is_manifest(kind: str) -> bool:
    """Release 0.1 stored manifests under the word "index"."""
    return kind.endswith((" manifest", " index"))


def entry_name(*parts: str) -> str:
    """The name under which a key is stored: a hash, so no key becomes a path."""
    return hashlib.sha256(msgpack.packb([part.encode(errors="surrogatepass") for part in parts])).hexdigest()


def pack_entry(name: str, kind: str, key: str, body: bytes, ttl: float | None, signing_key: bytes | None) -> bytes:
    """The bytes of a new entry. `key` is only a label for listings."""
    now = time.time()
    label = key[:LABEL_LENGTH].encode(errors="backslashreplace").decode()
    header = msgpack.packb([name, kind, label, len(body), now, None if ttl is None else now + ttl])
    return _with_prefix(header + body, len(header), signing_key)


def _with_prefix(content: bytes, header_length: int, signing_key: bytes | None) -> bytes:
    signature = hmac.digest(signing_key, content, "sha256") if signing_key else _UNSIGNED
    return _PREFIX.pack(MAGIC, xxhash.xxh3_128_digest(content), signature, header_length) + content


def read_header(name: str, head: bytes) -> Entry:
    """Describe an entry from its first bytes, which are not verified."""
    try:
        magic, _, _, length = _PREFIX.unpack_from(head)
        stored_name, kind, key, size, created, expires = msgpack.unpackb(head[_PREFIX.size : _PREFIX.size + length])
        expires = None if expires is None else float(expires)
        entry = Entry(name, str(kind), str(key), _PREFIX.size + length + size, float(created), expires)
    except (struct.error, ValueError, TypeError) as error:
        raise DamagedEntry("its header cannot be read") from error
    if magic != MAGIC or stored_name != name:
        raise DamagedEntry("it is not the entry of this key")
    return entry


def unpack_entry(name: str, data: bytes) -> tuple[Entry, bytes]:
    """The header and the body. Raises DamagedEntry if the checksum is wrong. The signature is not checked."""
    entry = read_header(name, data)
    _, checksum, _, length = _PREFIX.unpack_from(data)
    if xxhash.xxh3_128_digest(memoryview(data)[_PREFIX.size :]) != checksum:
        raise DamagedEntry("its checksum does not match")
    return entry, data[_PREFIX.size + length :]


def is_signed(data: bytes, signing_key: bytes) -> bool:
    """The signature covers the header, so it holds for one name and one expiry time only."""
    signature = _PREFIX.unpack_from(data)[2]
    return hmac.compare_digest(signature, hmac.digest(signing_key, memoryview(data)[_PREFIX.size :], "sha256"))


def version_of(head: bytes) -> bytes:
    """Bytes that differ between any two writes of an entry: its checksum, which covers the time, and its signature."""
    return head[: _PREFIX.size]


def has_signature(data: bytes) -> bool:
    return _PREFIX.unpack_from(data)[2] != _UNSIGNED


def signed_anew(data: bytes, signing_key: bytes | None) -> bytes:
    """The same entry, signed with `signing_key` instead. None removes the signature."""
    return _with_prefix(data[_PREFIX.size :], _PREFIX.unpack_from(data)[3], signing_key)


def listed(name: str, head: bytes, size: int) -> Entry:
    """Like `read_header`, but a bad header or length gives an entry of kind "damaged" instead of an error."""
    try:
        entry = read_header(name, head)
    except DamagedEntry:
        entry = None
    return entry if entry and entry.size == size else Entry(name, "damaged", "", size, 0.0, None)
