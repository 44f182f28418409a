"""Kernels do what their graph does: the same values, aliasing, updates and errors."""

import json
import logging
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torch.testing._internal.two_tensor import TwoTensor

import graphpickle
from graphpickle import GraphPickleWarning, UsageError
from tests.compiled.agreement import assert_same_outcome, both_routes, outcome_of, outcome_of_compiled
from tests.compiled.models import counting, program_of
from tests.support.processes import run_python

pytestmark = pytest.mark.slow


def test_a_size_of_one_runs_kernels_that_were_built_for_it():
    def resize_like(image, like):
        return F.interpolate(image, size=like.shape, mode="bilinear", align_corners=True)

    image = torch.arange(16.0).view(1, 1, 4, 4)
    served, _ = both_routes(program_of(resize_like, image, torch.ones(5, 6), shapes=(None, {0: Dim.DYNAMIC})))
    for like in (torch.ones(1, 6), torch.ones(2, 6)):
        torch.testing.assert_close(served(image, like), resize_like(image, like))


class Sharing(nn.Module):
    def __init__(self):
        super().__init__()
        self.prior = nn.Parameter(torch.ones(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        before = self.calls + 0
        self.calls.add_(1)
        hidden = x.sin()
        new = self.prior / 1.0, x / 1.0, before, self.calls + 0, hidden.clone(), hidden.clone()
        return *new, x[1:], self.prior.view(1, 3), hidden, hidden[:2]


def test_results_share_memory_exactly_where_the_models_do():
    for compiled in both_routes(export(Sharing(), (torch.ones(3),))):
        model, x = Sharing(), torch.randn(3)
        assert_same_outcome(outcome_of_compiled(compiled, (x,)), outcome_of(model, model.state_dict(), (x,)))


@pytest.mark.parametrize("native", [True, False])
def test_a_replaced_weight_is_used_by_calls_and_by_a_save(payload, native):
    compiled, model, x = graphpickle.loads(payload, native=native), counting(), torch.randn(3, 8)
    model.first.weight = model.second.weight = weight = nn.Parameter(torch.randn(8, 8))
    compiled.program.state_dict.update({"first.weight": weight, "second.weight": weight})
    saved, expected = graphpickle.loads(graphpickle.dumps(compiled), native=True), model(x, scale=2).values
    for run in (compiled, saved):
        torch.testing.assert_close(run(x, scale=2).values, expected)


def test_a_replaced_weight_of_another_layout_runs_the_graph(payload):
    compiled, model, x = graphpickle.loads(payload, native=True), counting(), torch.randn(3, 8)
    model.first.weight = model.second.weight = weight = nn.Parameter(torch.randn(8, 8).t())
    compiled.program.state_dict.update({"first.weight": weight, "second.weight": weight})
    with pytest.warns(GraphPickleWarning, match="take the weight"):
        torch.testing.assert_close(compiled(x, scale=2).values, model(x, scale=2).values)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.update({"first.weight": torch.ones(8, 8)}), "are tied"),
        (lambda state: state.update(calls=torch.zeros(2)), "another shape"),
        (lambda state: state.pop("calls"), "removed"),
        (lambda state: state.update(extra=torch.zeros(2)), "added"),
    ],
)
def test_a_replacement_that_the_graph_would_ignore_is_refused(payload, edit, message):
    compiled = graphpickle.loads(payload, native=True)
    edit(compiled.program.state_dict)
    for use in (lambda: compiled(torch.ones(2, 8), scale=2), lambda: graphpickle.dumps(compiled)):
        with pytest.raises(UsageError, match=message):
            use()


def assert_each_raises_alone(functions, good, bad):
    """One program gives each function an argument of its own, and a call spoils one argument at a time."""

    def run_all(*arguments):
        return [function(argument) for function, argument in zip(functions, arguments, strict=True)]

    served, _ = both_routes(program_of(run_all, *(good.clone() for _ in functions)))
    torch.testing.assert_close(served(*[good] * len(functions)), run_all(*[good] * len(functions)))
    silent = []
    for position, function in enumerate(functions):
        with pytest.raises((RuntimeError, IndexError)):
            function(bad)
        if not outcome_of_compiled(served, [bad if i == position else good for i in range(len(functions))]).error:
            silent.append(position)
    assert silent == []


def test_an_integer_division_by_zero_raises():
    divisions = [operator.floordiv, operator.mod, torch.fmod, lambda a, b: torch.div(a, b, rounding_mode="trunc")]
    functions = [lambda count, divide=divide: divide(count + 7, count) for divide in divisions]
    assert_each_raises_alone(functions, torch.tensor([1, -2, 3]), torch.tensor([5, 0, 5]))


def test_a_negative_index_raises_where_torch_does_not_count_from_the_end():
    table = torch.randn(3, 3)
    functions = [
        lambda index: F.embedding(index, table),
        lambda index: table.index_select(1, index),
        lambda index: table.gather(0, index[None]),
        lambda index: table.scatter(0, index[None], 1.0),
        lambda index: table.scatter_add(0, index[None], table),
        lambda index: table.scatter_reduce(0, index[None], table, "amax"),
        lambda index: table.index_add(0, index, table),
        lambda index: table.clone().index_copy_(0, index, table),
        lambda index: F.one_hot(index, 3),
        lambda index: F.cross_entropy(table, index),
    ]
    assert_each_raises_alone(functions, torch.tensor([2, 0, 1]), torch.tensor([0, -1, 1]))


class Doubled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(TwoTensor(torch.randn(4, 4), torch.randn(4, 4)), requires_grad=False)

    def forward(self, x):
        return x @ (self.weight * 2).get_elem_a()


def test_weights_that_are_tensor_subclasses_compile():
    model, x = Doubled(), torch.randn(2, 4)
    torch.testing.assert_close(graphpickle.compile(export(model, (x,)))(x), model(x))


def test_torchaos_int8_weights_are_served_from_a_file(quantization):
    model, x = nn.Sequential(nn.Linear(32, 32)), torch.randn(2, 32)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    for compiled in both_routes(export(model, (x,))):
        torch.testing.assert_close(compiled(x), model(x))


def test_a_compilation_that_succeeds_logs_no_errors(monkeypatch):
    def weighted(mask, weights):
        return mask.nonzero().float() * weights

    inputs, free = (torch.tensor([1, 0, 1, 1]), torch.randn(3, 1)), {0: Dim.DYNAMIC}
    program = program_of(weighted, *inputs, shapes=(free, free))
    errors, handler = [], logging.Handler(logging.ERROR)
    handler.emit = errors.append
    monkeypatch.setattr(logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [handler])
    torch.testing.assert_close(graphpickle.compile(program)(*inputs), weighted(*inputs))
    assert errors == []


SERVER = """
    import json, sys, torch, graphpickle
    programs = graphpickle.load(sys.argv[1], native=True, plain_containers=True)
    outputs = [served(torch.ones(2, 8), scale=2)["values"].tolist() for served in programs["stages"]]
    print(json.dumps([[served.is_native for served in programs["stages"]], "torch._dynamo" in sys.modules, outputs]))
"""


def test_a_file_with_several_programs_loads_without_dynamo(payload, tmp_path):
    graphpickle.dump({"name": "two", "stages": [graphpickle.loads(payload) for _ in range(2)]}, tmp_path / "two.gpk")
    are_native, has_dynamo, outputs = json.loads(run_python(SERVER, tmp_path / "two.gpk"))
    assert (are_native, has_dynamo) == ([True, True], False)
    for output in outputs:
        torch.testing.assert_close(torch.tensor(output), counting()(torch.ones(2, 8), scale=2).values)
