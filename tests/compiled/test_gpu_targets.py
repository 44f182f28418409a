"""Compiling for a GPU on a machine that has none, and serving the file on the GPU."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphpickle
from graphpickle._compiler.inductor.cross.attention import fused_attention
from tests.compiled.test_gpu import call, make_unusable
from tests.support.families import FAMILIES, seeded
from tests.support.machines import Machine

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

SIZES = (1, 2, 9)


class Wrapper(nn.Module):
    """As people write for export. It puts "model." before each key."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        output = self.model(x)
        return output if torch.is_tensor(output) else output[0]


class Attending(nn.Linear):
    def forward(self, x):
        return F.scaled_dot_product_attention(*[super().forward(x)] * 3, is_causal=True).sin()


def family(name):
    if name == "attention":
        torch.manual_seed(0)
        return Wrapper(Attending(16, 16)), lambda size: torch.randn(size, 2, 8, 16, generator=seeded(size))
    model, make_inputs = FAMILIES[name]()
    return Wrapper(model), lambda size: torch.utils._pytree.tree_leaves(make_inputs(size))[0]


def export_without_weights(name, folder):
    from safetensors.torch import save_model

    wrapper, make_input = family(name)
    program = torch.export.export(wrapper, (make_input(4),), dynamic_shapes=({0: Dim.DYNAMIC},))
    graphpickle.dump(program, folder / "exported.gpk", graphpickle.Options(tensors="external"))
    save_model(wrapper.model, folder / "model.safetensors")


def serve(name, path, weights):
    """Prints the operators of torch's that the kernels call."""
    served = graphpickle.load(path, native=True, state_dict=graphpickle.Renamed(weights, "model."))
    wrapper, make_input = family(name)
    for size in SIZES:
        found = served(make_input(size).cuda())
        torch.testing.assert_close(found.cpu(), wrapper(make_input(size)), rtol=1e-2, atol=1e-2)
    x = make_input(2).cuda()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        served(x)
    print(json.dumps(sorted(e.name for e in profile.events() if e.name.startswith("aten::") and not e.cpu_parent)))


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    (folder / "gpu.json").write_text(Machine(folder).run("-m", "graphpickle", "machine").stdout)
    return folder / "gpu.json"


@pytest.mark.parametrize(
    "name", ["attention", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("llama", "bert", "resnet"))]
)
def test_a_model_is_built_without_a_gpu_or_weights_as_it_would_be_with_them(name, target, tmp_path):
    export_without_weights(name, tmp_path)
    path, weights = tmp_path / "model.gpk", tmp_path / "model.safetensors"
    builder, server = Machine(tmp_path / "builder", gpus=False), Machine(tmp_path / "server", compilers=False)
    built = builder.run(
        "-m", "graphpickle", "compile", tmp_path / "exported.gpk", path, "--device", "cuda", "--target", target
    )
    assert (built.timings, built.devices) == (0, set()) and "warning" not in built.stderr
    make_unusable(builder)

    first = call(server, serve, name, path, weights)
    assert first.timings and not first.builds
    assert call(server, serve, name, path, weights).timings == 0
    assert ("attention" in first.stdout) == (name != "resnet")

    Machine(tmp_path / "second builder").run("-m", "graphpickle", "compile", path, path)
    assert len(graphpickle.inspect(path).compiled_code) == 1
    own = call(Machine(tmp_path / "new server", compilers=False), serve, name, path, weights)
    assert (own.timings, own.builds, own.stdout) == (0, [], first.stdout)


# The shapes of the query, the key, the value and a mask, and the keywords.
ATTENTION = {
    "plain": ([(2, 4, 5, 16)] * 3, {}),
    "causal": ([(2, 4, 5, 16)] * 3, {"is_causal": True, "scale": 0.5}),
    "causal with a longer key": ([(2, 4, 5, 16), (2, 4, 7, 16), (2, 4, 7, 16)], {"is_causal": True}),
    "grouped": ([(2, 4, 5, 16), (2, 2, 5, 16), (2, 2, 5, 16)], {"enable_gqa": True}),
    "one head for all": ([(2, 4, 5, 16), (2, 1, 5, 16), (2, 1, 5, 16)], {}),
    "one batch for all": ([(2, 4, 5, 16), (1, 4, 5, 16), (1, 4, 5, 16)], {}),
    "no batch": ([(4, 5, 16)] * 3, {}),
    "head of 6": ([(2, 4, 5, 6)] * 3, {}),
    "head of 12": ([(2, 4, 5, 12)] * 3, {}),
    "head of 264": ([(1, 1, 5, 264)] * 3, {}),
    "mask": ([*[(2, 4, 5, 16)] * 3, (2, 1, 5, 5)], {}),
    "aligned mask": ([*[(2, 4, 8, 16)] * 3, (8, 8)], {}),
    "expanded mask": ([*[(2, 4, 5, 16)] * 3, (2, 1, 5, 5)], {}),
    "transposed mask": ([*[(2, 4, 5, 16)] * 3, (2, 1, 5, 5)], {}),
    "no batch and a mask": ([*[(4, 5, 16)] * 3, (4, 5, 5)], {}),
}
LAYOUTS = {"expanded mask": lambda mask: mask[..., :1].expand_as(mask), "transposed mask": lambda mask: mask.mT}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("case", ATTENTION)
def test_attention_gets_the_kernel_that_torch_chooses_on_the_gpu(case, dtype):
    shapes, keywords = ATTENTION[case]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes[:3]] + [torch.rand(s) < 0.9 for s in shapes[3:]]
    on_gpu = [tensor.cuda() for tensor in inputs]

    def attend(*args):
        return F.scaled_dot_product_attention(*args[:3], *map(LAYOUTS.get(case, torch.clone), args[3:]), **keywords)

    def trace():
        with enable_python_dispatcher():
            return make_fx(attend, tracing_mode="fake")(*on_gpu)

    def fused_kernels(graph):
        return [node.target for node in graph.graph.nodes if "attention" in str(node.target)]

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        own = trace()
    with fused_attention(torch.cuda.get_device_capability()[0], lambda: None):
        described = trace()
    # An older torch fuses fewer cases.
    assert fused_kernels(described) == fused_kernels(own) or (torch.__version__ < "2.14" and not fused_kernels(own))
    torch.testing.assert_close(described(*on_gpu).cpu(), attend(*inputs), rtol=1e-2, atol=1e-2)


class Masked(nn.Module):
    """torch fuses attention with none of these masks. transformers makes the first when it is exported without one."""

    def forward(self, x):
        length = x.shape[2]
        rows = torch.arange(length, device=x.device)[:, None]
        for mask in ((rows > 0).expand(length, length), (rows <= rows.T).T, (rows.T > 0).T):
            x = F.scaled_dot_product_attention(x, x, x, mask)
        return x


@pytest.mark.filterwarnings("error::graphpickle.GraphPickleWarning")
def test_attention_is_fused_whatever_the_layout_of_a_boolean_mask():
    example = torch.randn(1, 2, 5, 8).cuda()
    compiled = graphpickle.compile(torch.export.export(Masked(), (example,), dynamic_shapes=({2: Dim("n", min=3)},)))
    for length in (5, 8, 11):
        x = torch.randn(1, 2, length, 8)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = compiled(x.cuda())
        assert [event.name for event in profile.events()].count("aten::_scaled_dot_product_efficient_attention") == 3
        torch.testing.assert_close(found.cpu(), Masked()(x), rtol=1e-3, atol=1e-3)
