"""The outer layer of a payload: header, frames, chunks of tensor data, their index, and the footer."""

import itertools
import struct
from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as checksum

from graphpickle._format import compression, documents, packing
from graphpickle._format.files import Write
from graphpickle._format.foreign import foreign_error
from graphpickle._format.schema import DUNDER_DATA, FEATURES
from graphpickle._format.sources import Source
from graphpickle._version import __version__
from graphpickle.errors import DamagedPayloadError, FormatVersionError, InvalidPayloadError, PayloadError
from graphpickle.options import Limits

MAGIC = b"\x89GPK\r\n\x1a\n"
END_MAGIC = b"\x89GPK end"
FORMAT_VERSION = 1
ALIGNMENT = 64
STRUCTURE, METADATA = "structure", "metadata"
PADDING = "padding"

_PREFIX = struct.Struct("<8sII")  # magic, format version, header length
_CHECKSUM = struct.Struct("<Q")
_INDEX_ROW = struct.Struct("<IBQ")  # stored length, codec, checksum
_FOOTER = struct.Struct("<QQQ")  # length of the data, number of chunks, checksum of the index
_FOOTER_SIZE = _FOOTER.size + _CHECKSUM.size + len(END_MAGIC)
_FRAME_FIELDS = ((str,), (int,), (int,), (int,))
_MAX_HEADER = 1 << 20
_MAX_ZSTD_RATIO = 1 << 15  # a block of 128 KiB takes at least four bytes


class StoredFrame(NamedTuple):
    offset: int
    stored_length: int
    length: int
    checksum: int


class StoredChunk(NamedTuple):
    offset: int
    length: int
    codec: int
    checksum: int


class ChunkIndex:
    """Where the chunks lie. It is kept in columns, so that a run of thousands can be checked at once."""

    def __init__(self, packed: memoryview, start: int) -> None:
        rows = list(_INDEX_ROW.iter_unpack(packed))
        columns: list[tuple[int, ...]] = list(zip(*rows, strict=True)) or [(), (), ()]
        self.lengths, self.codecs, self.checksums = columns
        steps = [length + -length % ALIGNMENT for length in self.lengths]
        *self.offsets, self.end = itertools.accumulate(steps, initial=start)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> StoredChunk:
        return StoredChunk(self.offsets[number], self.lengths[number], self.codecs[number], self.checksums[number])


class EncodedChunk(NamedTuple):
    codec: int
    parts: list[bytes | memoryview]
    checksum: int


def padding(length: int) -> int:
    return -length % ALIGNMENT


def write_container(
    write: Write,
    torch_version: str,
    frames: dict[str, bytes],
    level: int,
    chunks: Iterable[EncodedChunk],
    features: Iterable[str] = (),
    least_bytes: int = 0,
) -> int:
    """Write front to back, so that the chunks need not be held, nor the file seek. Returns the header's checksum."""
    stored = {kind: compression.compress_frame(data, level) for kind, data in frames.items()}
    if (missing := least_bytes - sum(map(len, stored.values()))) > 0:
        frames = {**frames, PADDING: bytes(missing)}
        stored[PADDING] = compression.uncompressed_frame(frames[PADDING])
    header = documents.pack(
        {
            "writer": __version__,
            "torch": torch_version,
            "features": sorted(features),
            "frames": [(kind, len(data), len(frames[kind]), checksum(data)) for kind, data in stored.items()],
        }
    )
    prefix = _PREFIX.pack(MAGIC, FORMAT_VERSION, len(header))
    header_checksum = checksum(prefix + header)
    front = b"".join([prefix, _CHECKSUM.pack(header_checksum), header, *stored.values()])
    write(front + bytes(padding(len(front))))
    index, data_length = bytearray(), 0
    for chunk in chunks:
        length = sum(map(len, chunk.parts))
        for part in (*chunk.parts, bytes(padding(length))):
            if len(part):
                write(part)
        index += _INDEX_ROW.pack(length, chunk.codec, chunk.checksum)
        data_length += length + padding(length)
    footer = _FOOTER.pack(data_length, len(index) // _INDEX_ROW.size, checksum(index))
    write(b"".join([index, footer, _CHECKSUM.pack(checksum(footer, header_checksum)), END_MAGIC]))
    return header_checksum


class Container:
    """An opened payload. Opening checks the header and the footer, in time that its size does not affect."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.frames: dict[str, StoredFrame] = {}
        self.checksum, frames_end = self._read_header()
        self.data_start = frames_end + padding(frames_end)
        self._read_footer(self.checksum)
        if any(source.read(frames_end, padding(frames_end))):
            raise DamagedPayloadError("the padding after the metadata frame is not zero")

    def stored_frame(self, kind: str) -> memoryview:
        frame = self.frames[kind]
        stored = self.source.read(frame.offset, frame.stored_length)
        if checksum(stored) != frame.checksum:
            raise DamagedPayloadError(f"the {kind} frame fails its checksum")
        return stored

    def check_frame_length(self, kind: str, limits: Limits) -> None:
        frame = self.frames[kind]
        read_so_far = self.frames[STRUCTURE].length if kind == METADATA else 0
        limits.enforce("max_decompressed_bytes", read_so_far + frame.length)
        if frame.length > frame.stored_length * _MAX_ZSTD_RATIO:
            raise InvalidPayloadError(f"the {kind} frame declares more bytes than it can hold")

    def frame(self, kind: str, limits: Limits) -> bytes:
        """A frame's bytes, checked and decompressed."""
        self.check_frame_length(kind, limits)
        return compression.decompress(self.stored_frame(kind), self.frames[kind].length)

    def chunks(self) -> ChunkIndex:
        index = self.source.read(self.data_start + self.data_length, self.chunk_count * _INDEX_ROW.size)
        if checksum(index) != self._index_checksum:
            raise DamagedPayloadError("the index of the tensor data fails its checksum")
        self.source.will_read(self.data_start, self.data_length)
        chunks = ChunkIndex(index, self.data_start)
        if chunks.end != self.data_start + self.data_length or not all(chunks.lengths):
            raise InvalidPayloadError("the chunks do not fill the tensor data")
        return chunks

    def _read_header(self) -> tuple[int, int]:
        start = _PREFIX.size + _CHECKSUM.size
        front = bytes(self.source.read(0, start))
        if not front.startswith(MAGIC):
            raise self._wrong_magic(front)
        if len(front) < start:
            raise DamagedPayloadError("it is truncated inside its header")
        _, self.format_version, length = _PREFIX.unpack_from(front)
        (expected,) = _CHECKSUM.unpack_from(front, _PREFIX.size)
        header = bytes(self.source.read(start, min(length, _MAX_HEADER)))
        if checksum(front[: _PREFIX.size] + header) != expected:
            cut = len(header) < length and not self._ends_properly()
            raise DamagedPayloadError("it is truncated inside its header" if cut else "the header fails its checksum")
        return expected, self._parse_header(header, start + length)

    def _parse_header(self, data: bytes, offset: int) -> int:
        header = packing.document_of(data, "writer", "torch")
        self.writer, self.torch_version = header["writer"], header["torch"]
        if not all(type(text) is str and text.isprintable() for text in (self.writer, self.torch_version)):
            raise InvalidPayloadError("the versions in the header are not plain text")
        upgrade = f"Upgrade to graphpickle {self.writer} or later, which wrote it; this is {__version__}."
        if self.format_version != FORMAT_VERSION:
            raise FormatVersionError(
                f"the payload has format version {self.format_version}, and only {FORMAT_VERSION} is known",
                remedy=upgrade,
            )
        self.features = packing.checked_items(header.get("features"), (str,), "required features")
        if unknown := sorted(set(self.features) - {*FEATURES.values(), DUNDER_DATA}):
            raise FormatVersionError(f"the payload needs the features {unknown!r}", remedy=upgrade)
        for kind, *numbers in packing.checked_rows(header.get("frames"), _FRAME_FIELDS, "header's frames"):
            if kind in self.frames or min(numbers) < 0:
                raise InvalidPayloadError("the header's list of frames is malformed")
            self.frames[kind] = frame = StoredFrame(offset, *numbers)
            offset += frame.stored_length
            if offset > self.source.size:
                raise DamagedPayloadError(f"it is truncated inside its {kind!r} frame")
        if not {STRUCTURE, METADATA} <= self.frames.keys():
            raise InvalidPayloadError("a frame is missing")
        return offset

    def _read_footer(self, header_checksum: int) -> None:
        size = self.source.size
        if not self._ends_properly() or size < self.data_start + _FOOTER_SIZE:
            raise self._wrong_end()
        footer = self.source.read(size - _FOOTER_SIZE, _FOOTER_SIZE)
        if (checksum(footer[: _FOOTER.size], header_checksum),) != _CHECKSUM.unpack_from(footer, _FOOTER.size):
            raise DamagedPayloadError("the footer fails its checksum, or is that of another payload appended to it")
        self.data_length, self.chunk_count, self._index_checksum = _FOOTER.unpack_from(footer)
        expected = self.data_start + self.data_length + self.chunk_count * _INDEX_ROW.size + _FOOTER_SIZE
        if size != expected:
            change = "truncated" if size < expected else "lengthened by extra bytes"
            raise DamagedPayloadError(f"it was {change}: it has {size:,} bytes, and its footer says {expected:,}")

    def _ends_properly(self) -> bool:
        return self.source.read(max(0, self.source.size - len(END_MAGIC)), len(END_MAGIC)) == END_MAGIC

    def _wrong_magic(self, front: bytes) -> PayloadError:
        if front and MAGIC.startswith(front):
            return DamagedPayloadError("it is truncated inside its header")
        if front[1:4] == MAGIC[1:4] or self._ends_properly():
            return DamagedPayloadError("the magic bytes of its header changed, as they do in a transfer as text")
        return foreign_error(self.source)

    def _wrong_end(self) -> PayloadError:
        tail = bytes(self.source.read(max(self.data_start, self.source.size - (1 << 20)), 1 << 20))
        if END_MAGIC in tail and (extra := len(tail) - tail.rindex(END_MAGIC) - len(END_MAGIC)):
            return DamagedPayloadError(f"{extra:,} trailing bytes follow its footer")
        return DamagedPayloadError(
            "its footer is missing, so it is truncated in or after its tensor data, or overwritten"
        )
