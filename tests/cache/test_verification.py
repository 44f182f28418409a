"""With the fix for a wrong result taken out, `verify=True` and Dynamo's own guards still catch it."""

import random
import types

import pytest
import torch
from torch import nn

from graphpickle import CacheError, GraphCache
from graphpickle._compiler.guards import kinds
from graphpickle._compiler.inductor.symbols import Symbols
from graphpickle._compiler.introspect import operators, origins, values
from graphpickle.cache.keys import dependencies, derive, objects

pytestmark = pytest.mark.slow

X = torch.arange(1.0, 5.0)


def without_refusals(patch):
    patch.setattr(derive, "_refuse_what_no_key_covers", lambda trace, observer: None)


def without_float_guards(patch):
    patch.setattr(Symbols, "_specialized", lambda self: set())
    patch.setattr(Symbols, "assumptions", lambda self: [])


def step(x, rate):
    return x - x.clamp(-rate, rate) * rate


def scheduled_float(cache, setting):
    fast, rates = cache.compile(step, backend="aot_eager"), (0.1, 0.05, 0.01)[:setting]
    return [fast(X, rate) for rate in rates], [step(X, rate) for rate in rates]


class DropPath(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        keep = 1 - self.rate
        return x * x.new_empty(1).bernoulli_(keep).fill_(1).div_(keep)


def repeated_blocks(cache, setting):
    blocks = [DropPath(rate) for rate in (0.1, 0.2, 0.5)[:setting]]
    with cache.activate():
        return [torch.compile(block, backend="aot_eager")(X) for block in blocks], [block(X) for block in blocks]


class ById(nn.Module):
    def forward(self, x):
        return x * (id(self) % 1009)


def state_by_id(cache, setting, blocks=(ById(), ById())):  # noqa: B008
    block = blocks[setting - 2]
    return cache.compile(block, backend="eager")(X), block(X)


def shuffled(x, generator):
    order = list(range(4))
    generator.shuffle(order)
    return x[order]


def own_generator(cache, setting):
    return cache.compile(shuffled, backend="eager")(X, random.Random(setting)), shuffled(X, random.Random(setting))


class Task:
    """Its hash stands for that of a string under another seed."""

    def __init__(self, weight, seed):
        self.weight = weight
        SEEDS[weight] = seed

    def __hash__(self):
        return hash_of(self)


SEEDS = {}


def hash_of(task):
    return task.weight * SEEDS[task.weight] % 5


class Heads(nn.Module):
    def forward(self, x):
        return torch.stack([x * task.weight for task in self.tasks])


def order_of_a_set(cache, setting):
    model = Heads()
    model.tasks = {Task(weight, setting) for weight in (1, 2, 3, 4)}
    return cache.export(model, (X,)).module()(X), model(X)


def without_set_order(patch):
    patch.setattr(dependencies.Contents, "observe", lambda self, observer: "")


def program_in(source, setting, name="program"):
    module = types.ModuleType(name)
    exec(source.replace("$", str(setting)), vars(module))
    return module


def allowed_function(cache, setting):
    program = program_in("def scale(x): return x * 2\ndef f(x): return scale(x) + 0", setting)
    if setting == 2:
        torch.compiler.allow_in_graph(program.scale)
    return cache.compile(program.f, backend="aot_eager")(X), X * 2


def without_treatment(patch):
    patch.setattr(values, "dynamo_treatment", lambda function: "")


def operator_taken_for_torchs(cache, setting):
    @torch.library.custom_op("quantized_ops::verified", mutates_args=())
    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x.round()

    rounded.register_fake(torch.empty_like)
    rounded.register_autograd(lambda ctx, grad, factor=setting: grad * factor)
    x = X.clone().requires_grad_()
    cache.compile(lambda x: torch.ops.quantized_ops.verified(x).sum(), backend="aot_eager")(x).backward()
    return x.grad, torch.full((4,), float(setting))


def without_operators(patch):
    """This also stands for a rebuilt library, whose operator is traced through in the same way."""
    patch.setattr(operators, "is_custom", lambda name: False)
    patch.setattr(operators, "overrides_of_torch", list)


class Penalized(nn.Module):
    def forward(self, x):
        return x * self.settings().scale


def module_taken_for_a_tool(cache, setting, patch=pytest.MonkeyPatch):
    model = Penalized()
    tool = program_in("class Settings:\n scale = $", setting, "coverage")
    tool.__file__, model.settings = "/project/coverage.py", tool.Settings
    with patch.context() as context:
        context.setitem(origins.sys.modules, "coverage", tool)
        return cache.export(model, (X,)).module()(X), X * setting


def without_origins(patch):
    patch.setattr(origins, "_is_at_home", lambda package, file: True)


def pydantic_default(cache, setting):
    model = Penalized()
    model.settings = pytest.importorskip("pydantic").create_model("Settings", scale=(int, setting))
    return cache.export(model, (X,)).module()(X), X * setting


def without_pydantic_fields(patch):
    members = objects.class_members
    patch.setattr(objects, "class_members", lambda cls: {k: v for k, v in members(cls).items() if "pydantic" not in k})


FAULTS = [
    (scheduled_float, without_float_guards),
    (repeated_blocks, without_float_guards),
    (state_by_id, without_refusals),
    (own_generator, without_refusals),
    (order_of_a_set, without_set_order),
    (allowed_function, without_treatment),
    (operator_taken_for_torchs, without_operators),
    (module_taken_for_a_tool, without_origins),
    (pydantic_default, without_pydantic_fields),
]
# With these versions of torch, Dynamo traces the program so that it is right even without the fix.
IMMUNE = {"2.11": (repeated_blocks, own_generator), "2.16": (scheduled_float,)}


@pytest.mark.parametrize(("program", "take_out_fix"), FAULTS, ids=[program.__name__ for program, _ in FAULTS])
def test_verification_catches_a_stale_entry(program, take_out_fix, folder, monkeypatch, warnings_logged):
    if program in IMMUNE.get(".".join(torch.__version__.split(".")[:2]), ()):
        pytest.skip("this torch does not have the fault")
    monkeypatch.delenv("GRAPHPICKLE_CACHE_CHECK_GUARDS")
    take_out_fix(monkeypatch)
    for setting in (2, 3):
        torch.compiler.reset()
        torch.testing.assert_close(*program(GraphCache(folder, verify=setting == 3), setting))
    assert any("differs from a fresh trace" in warning for warning in warnings_logged())


def test_verification_repeats_the_side_effects_of_an_export(folder, monkeypatch):
    monkeypatch.setattr("graphpickle.cache.export.exporting.ExportTask._refuse_changes", lambda self: None)
    for verify in (False, True):
        cache, shapes, model = GraphCache(folder, verify=verify), [], nn.Sequential(nn.Tanh())
        model[0].register_forward_hook(lambda module, inputs, output, shapes=shapes: shapes.append(len(output)))
        cache.export(model, (X,))
        assert shapes == [4]
    assert cache.stats().hits == 1


def test_the_test_mode_fails_where_only_dynamos_guards_reject_a_call(cache, monkeypatch):
    monkeypatch.setattr(kinds.Value, "install", lambda self, tree: None)
    fast = cache.compile(lambda x, scale: x * scale, backend="eager")
    fast(X, 2)
    with pytest.raises(CacheError, match="Dynamo's reject"):
        fast(X, 3)
