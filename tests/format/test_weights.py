"""Chunks of tensor data."""

import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graphpickle as gp
from graphpickle._format import packing, planes
from graphpickle._format.budget import Budget
from graphpickle._format.weights import CHUNK_BYTES, SMALL_BYTES
from tests.support.payloads import documents_of, sealed

NEAR_A_BOUNDARY = st.builds(
    int.__add__, st.sampled_from([4, 64, SMALL_BYTES // 4, SMALL_BYTES // 2, CHUNK_BYTES // 2]), st.integers(-4, 4)
)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            NEAR_A_BOUNDARY,
            st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.cfloat]),
            st.sampled_from([0.0, 0.02, 9.0]),
        )
    ),
    st.booleans(),
)
def test_any_mix_of_storages_is_lossless(specifications, compress):
    generator = torch.Generator().manual_seed(0)
    tensors = [(torch.randn(count, generator=generator) * scale).to(dtype) for count, dtype, scale in specifications]
    assert gp.differences(tensors, gp.loads(gp.dumps(tensors, gp.Options(compress_weights=compress)))) == []


def test_every_bit_pattern_of_a_float_survives_its_planes():
    patterns = torch.cat([torch.arange(-(1 << 15), 1 << 15).to(torch.int16), torch.zeros(1 << 18, dtype=torch.int16)])
    for dtype in (torch.bfloat16, torch.float32):
        payload = gp.dumps(patterns.view(dtype))
        assert len(payload) < patterns.nbytes / 2
        assert torch.equal(gp.loads(payload).view(torch.int16), patterns)


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("lowest", [0, 1, 120, 240])
def test_every_exponent_survives_as_an_outlier_of_any_window(width, lowest):
    generator = np.random.default_rng(0)
    exponents = generator.integers(lowest, lowest + 16, 1 << 18)
    exponents[np.linspace(0, len(exponents) - 1, 256).astype(int)] = range(256)
    words = generator.integers(0, 1 << 32, len(exponents)) & ~(0xFF << 23) | exponents << 23
    raw = (words >> 32 - 8 * width).astype(f"<u{width}").view(np.uint8)
    split, out = planes.split(raw.data, width), bytearray(len(raw))
    assert (split.window[0], len(split.window)) == (lowest, 1 + 5 * 240)
    planes.join(split, memoryview(out))
    assert out == raw.tobytes()


@pytest.mark.parametrize(
    "window", [bytes([241]), bytes(2), bytes([1]) + (1 << 14).to_bytes(4, "little") + bytes(1)], ids=range(3)
)
def test_a_forged_window_is_refused(window):
    def forge(chunk):
        *lengths, old = struct.unpack_from("<IIII", chunk)
        return struct.pack("<IIII", *lengths, len(window)) + chunk[16:-old] + window

    payload = gp.dumps(torch.ones(1 << 14))
    with pytest.raises(gp.InvalidPayloadError, match="exponent"):
        gp.loads(sealed(payload, documents_of(payload), forge))


@given(st.lists(st.integers(-(2**31), 2**31 - 1)))
def test_columns(column):
    assert packing.unpack_column(packing.pack_column(column), Budget(gp.Limits(), 0)) == column


def test_noise_stays_raw():
    noise = torch.randint(0, 256, (3 << 20,), dtype=torch.uint8).view(torch.float32)
    assert gp.dumps(noise) == gp.dumps(noise, gp.Options(compress_weights=False))


def test_bytes_do_not_depend_on_the_number_of_threads():
    tensor, threads = torch.randn(5 << 20), torch.get_num_threads()
    try:
        payloads = {(torch.set_num_threads(count), gp.dumps(tensor)) for count in (1, 4)}
    finally:
        torch.set_num_threads(threads)
    assert len(payloads) == 1


@pytest.mark.parametrize("direction", ["dump", "load"])
def test_progress_rises_to_the_total(direction):
    tensor, calls = torch.randn(5 << 20), []
    payload = gp.dumps(tensor, progress=(lambda *call: calls.append(call)) if direction == "dump" else None)
    gp.loads(payload, progress=(lambda *call: calls.append(call)) if direction == "load" else None)
    assert len(calls) > 2 and calls == sorted(calls) and calls[-1] == (tensor.nbytes, tensor.nbytes)


def test_a_fake_load_reads_no_weights():
    class Counting(io.BytesIO):
        count = 0

        def readinto(self, buffer):
            self.count += len(buffer)
            return super().readinto(buffer)

    file = Counting(gp.dumps(torch.randn(5 << 20)))
    assert gp.load(file, fake=True).shape == (5 << 20,)
    assert 0 < file.count < 1000
