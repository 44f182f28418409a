"""Both directions on a real GPU. Each model is lowered on the device that it is saved from.

The sweep rehearses the same bodies with the CPU in the GPU's place.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import Llama
from graphpickle import Options
from tests.devices.graphs import SelfAttention, assert_matches, moved, with_gradients
from tests.inputs.hard_graphs import via_dynamo
from tests.support.processes import run_python

both_directions = pytest.mark.parametrize(
    ("source", "target"),
    [
        pytest.param("cpu", "cuda", marks=pytest.mark.cuda),
        pytest.param("cuda", "cpu", marks=pytest.mark.cuda),
        pytest.param("cpu", "cpu", marks=pytest.mark.sweep),
    ],
)
on_a_gpu = pytest.mark.parametrize(
    "gpu", [pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("cpu", marks=pytest.mark.sweep)]
)


@pytest.fixture(autouse=True)
def full_precision():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


FRONT_ENDS = {
    "dynamo": via_dynamo,
    "make_fx": lambda model, x: (make_fx(model)(x), (x,)),
    "export": lambda model, x: (torch.export.export(model, (x,)).module(), (x,)),
}


def assert_moves(model, x, front_end, source, target, tolerance=1e-3):
    model, x = model.to(source), x.to(source)
    with torch.no_grad():
        gm, inputs = moved(FRONT_ENDS[front_end](model, x), target)
        outputs = tree_leaves(gm(*inputs))
        assert {output.device.type for output in outputs} == {target}
        assert_matches(outputs, model(x), tolerance)


@both_directions
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_resnet(front_end, source, target):
    models = pytest.importorskip("torchvision.models")
    assert_moves(models.resnet18().eval(), torch.randn(2, 3, 64, 64), front_end, source, target)


@both_directions
@pytest.mark.parametrize("front_end", ["dynamo", "export"])
def test_llama(front_end, source, target):
    pytest.importorskip("transformers")
    assert_moves(Llama(2), torch.randint(0, 64, (1, 9)), front_end, source, target)


class Casting(nn.Linear):
    def forward(self, x):
        with torch.autocast(x.device.type):
            return super().forward(x)


@both_directions
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_autocast(front_end, source, target):
    assert_moves(Casting(16, 16), torch.randn(4, 16), front_end, source, target, 3e-2)


def attend(x, weight):
    heads = F.rms_norm(x, [32], weight).unflatten(2, (2, 16)).transpose(1, 2)
    mask = torch.ones(7, 7, dtype=torch.bool, device=x.device).tril()
    causal = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return F.scaled_dot_product_attention(causal, heads, heads, mask)


def normalize(x, weight):
    return F.batch_norm(x.mT.unsqueeze(3).contiguous(), None, None, weight, weight, True)


@both_directions
@pytest.mark.parametrize("function", [attend, normalize])
def test_backward_graph(function, source, target):
    inputs = torch.randn(2, 7, 32, device=source), torch.randn(32, device=source)
    joint = with_gradients(function)
    gm, moved_inputs = moved((make_fx(joint)(*inputs), inputs), target)
    assert_matches(gm(*moved_inputs), joint(*inputs), 1e-3)


@both_directions
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_in_half_precision(dtype, source, target):
    """Which kernel takes bfloat16 depends on the GPU."""
    inputs = [torch.randn(2, 2, 7, 16, device=source, dtype=dtype) for _ in range(3)]
    joint = with_gradients(F.scaled_dot_product_attention)
    gm, moved_inputs = moved((make_fx(joint)(*inputs), inputs), target)
    assert_matches(gm(*moved_inputs), joint(*inputs))


@on_a_gpu
def test_cpu_attention_runs_a_fused_kernel(gpu):
    x = torch.randn(2, 5, 16)
    gm = moved(make_fx(SelfAttention())(x), gpu)
    assert ("_scaled_dot_product_efficient_attention" in gm.code) == (gpu == "cuda" and not torch.version.hip)
    assert_matches(gm(x.to(gpu)), SelfAttention()(x), 1e-3)


def assert_weights_arrive(gpu, options=None):
    """The large tensors are uploaded by several threads, and the small ones go through the host."""
    large = torch.randn(3000, 3000, dtype=torch.float32, device="cpu")
    saved = large, large[1], large[:2, :3].clone(), large.bfloat16(), large[:0].clone()
    loaded = moved(saved, gpu, options)
    assert loaded[1].data_ptr() == loaded[0][1].data_ptr()
    for there, back, original in zip(loaded, moved(loaded, "cpu"), saved, strict=True):
        assert there.device.type == torch.device(gpu).type
        assert torch.equal(there.cpu(), original) and torch.equal(back, original)


@on_a_gpu
@pytest.mark.parametrize("compress", [True, False])
def test_weights_arrive_exactly_and_stay_shared(compress, gpu):
    assert_weights_arrive(gpu, Options(compress_weights=compress))


@on_a_gpu
def test_weights_arrive_whatever_the_default_tensor_type(gpu):
    half = "torch.cuda.HalfTensor" if gpu == "cuda" else "torch.HalfTensor"
    run_python(f"from {__name__} import *; torch.set_default_tensor_type({half}); assert_weights_arrive({gpu!r})")


@pytest.mark.cuda
def test_an_upload_makes_no_context_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    run_python(
        f"""
        from {__name__} import *
        torch.cuda.set_device(1)
        assert_weights_arrive("cuda:1")
        assert torch._C._cuda_hasPrimaryContext(1) and not torch._C._cuda_hasPrimaryContext(0)
        """
    )
