"""Tensors of every kind, real and fake."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import graphpickle as gp
from tests.inputs.hard_graphs import Scaled
from tests.support.round_trips import TRUSTED, assert_runs_the_same, round_trip

DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype) and "torch.q" not in str(v)}, key=str)


class Tagged(torch.Tensor):
    pass


class Sharded(nn.Parameter):
    pass


def raw_bytes(tensor):
    return bytes(tensor.untyped_storage().tolist())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [48, 1 << 16])
def test_every_dtype_keeps_its_bits(dtype, count):
    tensor = torch.randint(0, 2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8).view(dtype)
    loaded = gp.loads(gp.dumps(tensor))
    assert (loaded.dtype, loaded.shape) == (dtype, tensor.shape)
    assert torch.equal(loaded.view(torch.uint8), tensor.view(torch.uint8))
    assert gp.loads(gp.dumps(tensor), fake=True).dtype is dtype


def views():
    pool = torch.randn(4, 6)
    wave = torch.randn(3, 2, dtype=torch.cfloat)
    return {
        "strided": [
            pool,
            pool.T,
            pool[1:, ::2],
            pool[2, 3],
            pool[:0],
            pool[0].expand(5, 6),
            pool.flatten().unfold(0, 3, 1),
        ],
        "without their base": [pool[3], pool[1]],
        "across dtypes": [pool[1].view(torch.int16), pool, pool.view(torch.uint8), pool.view(torch.float64)],
        "lazy bits": [wave.conj(), wave, wave.conj().imag, torch.view_as_real(wave), torch._neg_view(wave)],
        "memory formats": [
            torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            torch.randn(2, 3, 1, 4, 5).to(memory_format=torch.channels_last_3d),
            torch.randn(3).as_strided((1, 3), (77, 1)),
        ],
        "nothing": [torch.empty(0), torch.empty(3, 0, 2), torch.tensor(1.5), torch.empty(0, dtype=torch.uint8)],
        "gradients": [
            nn.Parameter(pool),
            nn.Parameter(pool[1], requires_grad=False),
            torch.ones(2, requires_grad=True),
        ],
    }


@pytest.mark.parametrize("name", views())
def test_views_keep_geometry_and_sharing(name):
    tensors = views()[name]
    loaded = round_trip(tensors)
    assert [raw_bytes(t) for t in loaded] == [raw_bytes(t) for t in tensors]


@pytest.mark.parametrize("name", views())
def test_fake_views_keep_aliasing_and_base(name):
    with FakeTensorMode():
        tensors = views()[name]
    loaded = round_trip(tensors)
    assert all(isinstance(t, FakeTensor) for t in loaded)
    assert [t._base is None for t in loaded] == [t._base is None for t in tensors]


def test_fake_tensors_keep_their_place_in_autograd():
    with FakeTensorMode():
        leaf = torch.ones(4, 4, requires_grad=True)
        result = leaf * 2
        with torch.no_grad():
            quiet = leaf[0]
        late = torch.ones(4)[1:].requires_grad_()
        tensors = [leaf, result, result.T, leaf[1], quiet, late, late[1:]]
    loaded = round_trip(tensors)
    assert [(t.requires_grad, t.is_leaf) for t in loaded] == [(t.requires_grad, t.is_leaf) for t in tensors]
    assert loaded[2]._base is loaded[1]


def test_a_write_is_seen_through_every_view():
    pool = torch.zeros(8)
    head, bits = gp.loads(gp.dumps((pool[:4], pool.view(torch.int32)[2:])))
    head[3] = 1.0
    assert bits[1] == 0x3F800000


def test_saving_leaves_storages_resizable_and_loads_them_so():
    tensor = torch.ones(1 << 14)
    loaded = gp.loads(gp.dumps(tensor))
    assert tensor.resize_(1 << 15).shape == loaded.resize_(1 << 15).shape


def unusual():
    dense = torch.randn(4, 4).tril()
    scales, zeros = torch.rand(4) + 0.1, torch.arange(4)
    return {
        "coo": dense.to_sparse(),
        "coo uncoalesced": torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], (2,)),
        "coo hybrid": dense.to_sparse(1),
        "coo empty": torch.zeros(3, 3).to_sparse(),
        "coo parameter": nn.Parameter(dense.to_sparse()),
        "csr": dense.to_sparse_csr().requires_grad_(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 2)),
        "bsc": dense.to_sparse_bsc((2, 2)),
        "batched csr": torch.ones(2, 3, 3).to_sparse_csr(),
        **{
            str(d): torch.quantize_per_tensor(dense, 0.1, 1, d)
            for d in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2)
        },
        "quantized view": torch.quantize_per_tensor(dense, 0.1, 1, torch.qint8).T[1:],
        "per channel": torch.quantize_per_channel(dense, scales, zeros, 1, torch.qint8),
        "per channel float": torch.quantize_per_channel(dense, scales, zeros.float(), 0, torch.quint8),
        "jagged": torch.nested.nested_tensor([dense[:1], dense[1:]], layout=torch.jagged),
        "nested": torch.nested.nested_tensor([dense[:1], dense[1:, :2]]),
        "mkldnn": dense.to_mkldnn(),
        "meta": torch.empty(3, 5, device="meta").T,
        "subclass": dense.as_subclass(Tagged),
        "parameter subclass": Sharded(dense),
        "wrapper": Scaled(torch.ones(3, dtype=torch.int8), 0.5),
        "wrapper parameter": nn.Parameter(Scaled(torch.ones(3, dtype=torch.int8), 0.5), requires_grad=False),
    }


@pytest.mark.parametrize("name", unusual())
def test_unusual_tensors(name):
    tensor = unusual()[name]
    first, second = round_trip((tensor, tensor), trusted=TRUSTED)
    assert first is second
    assert (type(first), isinstance(first, nn.Parameter)) == (type(tensor), isinstance(tensor, nn.Parameter))


@pytest.mark.parametrize("name", [n for n in unusual() if n != "nested"])
def test_unusual_tensors_load_fake(name):
    tensor = unusual()[name]
    fake = gp.loads(gp.dumps(tensor), fake=True, trusted=TRUSTED)
    assert torch._subclasses.fake_tensor.is_fake(fake)
    assert (fake.dtype, fake.dim(), fake.size(0)) == (tensor.dtype, tensor.dim(), tensor.size(0))
    if name != "jagged":
        assert gp.loads(gp.dumps(fake), trusted=TRUSTED).layout == fake.layout


def test_attributes_of_tensors_survive():
    weight = nn.Parameter(torch.ones(3))
    weight.shard, weight.scale = ("rows", 2), torch.tensor(0.5)
    torch._dynamo.mark_dynamic(weight, 0)
    loaded = gp.loads(gp.dumps(weight))
    assert (loaded.shard, loaded.scale) == (("rows", 2), 0.5)
    assert vars(loaded).keys() == {"shard", "scale"}


def test_a_freed_storage_is_refused_with_its_path():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(gp.UnsupportedValueError, match=r"root\['w'\].*freed"):
        gp.dumps({"w": freed})
    assert gp.loads(gp.dumps(freed, gp.Options(tensors="fake"))).shape == (4,)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "IntxWeightOnlyConfig"]
)
def test_torchao_weights(config, quantization):
    model = nn.Sequential(nn.Linear(32, 32)).eval()
    quantization.quantize_(model, getattr(quantization, config)())
    x = torch.randn(2, 32)
    with torch.no_grad():
        loaded = assert_runs_the_same(torch.fx.symbolic_trace(model), (x,), trusted=["torchao"])
        assert type(loaded.get_submodule("0").weight) is type(model[0].weight)
        program = round_trip(torch.export.export(model, (x,)), trusted=["torchao"])
        assert torch.equal(program.module()(x), model(x))


@pytest.mark.parametrize("ambient", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")])
def test_ambient_modes_change_nothing(ambient):
    saved = (make_fx(lambda x: x[1:] * 2, tracing_mode="symbolic")(torch.ones(4)), nn.Parameter(torch.ones(2)))
    expected = gp.dumps(saved)
    with ambient():
        assert gp.dumps(saved) == expected
        loaded = gp.loads(expected)
    assert gp.differences(saved, loaded) == []
    assert not loaded[1].is_inference()
