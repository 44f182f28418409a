"""Optimizers and other people's models agree with eager over several steps, cold, warm, and warm with new weights."""

import pytest
import torch

from tests.cache.restarts.cases import Case
from tests.cache.restarts.running import judge
from tests.support.families import FAMILIES

pytestmark = pytest.mark.slow

# torch makes no graph of Adafactor's step. LBFGS needs a closure, and SparseAdam sparse gradients.
OPTIMIZERS = sorted(
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and name not in ("Optimizer", "Adafactor", "LBFGS", "SparseAdam")
)
OPTIMIZER = """
torch.manual_seed($)
layer = nn.Linear(3, 2, bias=False)
optimizer = torch.optim.{name}(layer.parameters(), lr={rate})
scheduler = {scheduler}
def build(): return optimizer.step
def drive(step, model):
    for _ in range(3):
        layer(torch.ones(2, 3)).square().sum().backward()
        step()
        optimizer.zero_grad()
        if scheduler: scheduler.step()
    return layer.weight, dict(sorted(optimizer.state[layer.weight].items()))
"""
FAMILY = """
from tests.support.families import FAMILIES
network, make_inputs = FAMILIES[{name!r}]()
with torch.no_grad():
    for weight in network.parameters(): weight.add_($ / 100)
args, kwargs = make_inputs(2)
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network
    def forward(self, *inputs):
        output = self.network(**dict(zip(kwargs, inputs))) if kwargs else self.network(*inputs)
        return output if torch.is_tensor(output) else output[0]
def example(): return (*args, *kwargs.values())
def drive(run, model):
    with torch.no_grad(): return [run(*[tensor.roll(step, -1) for tensor in example()]) for step in range(3)]
"""
STATIC_CACHE = """
import transformers
from tests.support.families import DECODER, token_ids
torch.manual_seed($)
config = transformers.LlamaConfig(**DECODER | {"use_cache": True})
def build(): return transformers.LlamaForCausalLM(config).eval()
@torch.no_grad()
def drive(run, model):
    logits = []
    for request in token_ids(2):
        cache = transformers.StaticCache(config=config, max_cache_len=8)
        model(request[None, :3], past_key_values=cache)
        logits += [run(request[None, at : at + 1], past_key_values=cache).logits for at in range(3, 6)]
    return logits, cache.layers[0].keys
"""
TRAINING_STEP = """
torch.manual_seed($)
network = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
def f(x):
    loss = network(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
def drive(step, model): return [step(torch.randn(8, 4)) for _ in range(3)], dict(network.state_dict())
"""
NEW_WEIGHTS_HIT = frozenset({"live"})


def optimizer_case(name, scheduled, backend="aot_eager"):
    """A rate that a scheduler changes is a tensor, as torch advises for compiled steps."""
    scheduler = "torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)" if scheduled else None
    text = OPTIMIZER.format(name=name, rate="torch.tensor(0.1)" if scheduled else 0.1, scheduler=scheduler)
    return Case(f"{name}{' with a scheduler' * scheduled}", text, "compile", backend, NEW_WEIGHTS_HIT)


def family_case(name, way, *marks):
    return Case(f"{name}/{way}", FAMILY.format(name=name), way, "aot_eager", NEW_WEIGHTS_HIT.union(marks))


def faults(cases, folder):
    return {verdict.case.name: verdict.faults() for verdict in judge([cases], folder) if verdict.faults()}


def test_common_optimizers(tmp_path):
    assert faults([optimizer_case("AdamW", False), optimizer_case("SGD", True)], tmp_path) == {}


@pytest.mark.sweep
def test_every_optimizer(tmp_path):
    assert faults([optimizer_case(name, flag) for name in OPTIMIZERS for flag in (False, True)], tmp_path) == {}


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["compile", "export"])
def test_every_family(way, tmp_path):
    """Verification raises no false alarm on them either."""
    for package in ("transformers", "timm", "torchvision"):
        pytest.importorskip(package)
    assert faults([family_case(name, way, "checked") for name in FAMILIES], tmp_path) == {}


@pytest.mark.sweep
def test_with_inductor(tmp_path):
    pytest.importorskip("transformers")
    cases = [
        optimizer_case("AdamW", True, "inductor"),
        Case("static KV cache", STATIC_CACHE, "compile", "inductor", NEW_WEIGHTS_HIT),
        Case("training step", TRAINING_STEP, "compile", "inductor", NEW_WEIGHTS_HIT),
    ]
    assert faults(cases, tmp_path) == {}
