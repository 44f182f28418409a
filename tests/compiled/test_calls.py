"""Calling a compiled program, judged by the eager model."""

import copy

import pytest
import torch
from torch.export import Dim

import graphpickle
from graphpickle import CompileError, GraphPickleWarning, UnsupportedValueError, UsageError
from tests.compiled.models import counting, counting_program, program_of
from tests.support.processes import run_python


@pytest.fixture(params=[True, False], ids=["kernels", "graph"])
def compiled(request, payload):
    loaded = graphpickle.loads(payload, native=request.param)
    assert loaded.is_native is request.param
    return loaded


def assert_same(compiled, model, x):
    found, expected = compiled(x, scale=2), model(x, scale=2)
    assert (type(found), found.rows, found.label, found.absent) == (type(expected), len(x), "scores", None)
    torch.testing.assert_close(found.values, expected.values)


def test_sizes_strides_and_buffer_updates_are_as_in_eager(compiled):
    model = counting()
    inputs = torch.randn(4, 8), torch.randn(1, 8), torch.randn(8, 64).t(), torch.randn(8).expand(3, 8)
    for x in (*inputs, torch.randn(9, 16)[2:, ::2]):
        assert_same(compiled, model, x)
    assert compiled.program.state_dict["calls"] == 5


def test_the_graph_and_the_kernels_share_their_state(payload):
    compiled, model = graphpickle.loads(payload, native=True), counting()
    assert_same(compiled, model, torch.randn(2, 8))
    x = torch.randn(2, 8)
    torch.testing.assert_close(compiled.program.module()(x, scale=2).values, model(x, scale=2).values)
    with torch.no_grad():
        compiled.program.state_dict["second.weight"].mul_(3)
        model.second.weight.mul_(3)
    assert_same(compiled, model, x)
    assert_same(graphpickle.loads(graphpickle.dumps(compiled), native=True), model, x)


def test_kernels_run_no_operator_that_they_replace(payload):
    def operators(native):
        compiled = graphpickle.loads(payload, native=native)
        with torch.profiler.profile() as profile:
            compiled(torch.ones(2, 8), scale=2)
        return {event.name for event in profile.events()}

    assert "aten::relu" in operators(False) - operators(True)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((torch.ones(65, 8),), {"scale": 2}, r"needs x.size\(\)\[0\] <= 64, but x is \(65, 8\)"),
        ((torch.ones(2, 9),), {"scale": 2}, r"x.size\(\)\[1\] == 8"),
        ((torch.ones(2, 8, 1),), {"scale": 2}, "3 dimensions"),
        ((torch.ones(2, 8).double(),), {"scale": 2}, "float64"),
        ((torch.ones(2, 8, device="meta"),), {"scale": 2}, "on meta"),
        (([1.0],), {"scale": 2}, "x is a list, not a tensor"),
        ((torch.ones(2, 8),), {"scale": 3}, "holds only for 2"),
        ((torch.ones(2, 8),), {"scale": 2.0}, "holds only for 2"),
        ((torch.ones(2, 8),), {}, r"1 by position and \['scale'\] by keyword"),
        ((torch.ones(2, 8), 2), {}, "not arranged"),
    ],
)
def test_other_inputs_are_refused_before_anything_runs(compiled, args, kwargs, message):
    with pytest.raises(UsageError, match=message):
        compiled(*args, **kwargs)
    assert compiled.program.state_dict["calls"] == 0


def test_the_callers_modes_change_nothing(compiled):
    model, x = counting(), torch.randn(3, 8)
    for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")):
        with mode:
            found = compiled(x, scale=2).values
        torch.testing.assert_close(found, model(x, scale=2).values)
        assert not found.requires_grad


def test_what_kernels_cannot_take_goes_to_the_graph_with_one_warning(payload):
    compiled, model = graphpickle.loads(payload, native=True), counting()
    with pytest.warns(GraphPickleWarning, match="other sizes") as caught:
        for _ in range(2):
            assert_same(compiled, model, torch.ones(0, 8))
    assert len(caught) == 1
    with pytest.warns(GraphPickleWarning, match="not an ordinary tensor"):
        assert_same(compiled, model, torch.randn(2, 8, dtype=torch.cfloat).conj().imag)
    x = torch.randn(2, 8, requires_grad=True)
    with pytest.warns(GraphPickleWarning, match="gradients"):
        found = torch.autograd.grad(compiled(x, scale=2).values.sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(model(x, scale=2).values.sum(), x))


def test_a_size_of_one_that_changes_a_shape_has_kernels_of_its_own():
    compiled = graphpickle.compile(program_of(lambda x: x.squeeze(0), torch.ones(3, 2), shapes=({0: Dim.DYNAMIC},)))
    assert compiled(torch.ones(5, 2)).shape == (5, 2)
    assert compiled(torch.ones(1, 2)).shape == (2,)


def test_a_convolution_takes_batches_on_both_sides_of_torchs_thresholds():
    convolution = torch.nn.Conv2d(2, 2, 1, bias=False)
    program = torch.export.export(convolution, (torch.ones(2, 2, 4, 4),), dynamic_shapes=({0: Dim("n")},))
    compiled = graphpickle.compile(program, layout_optimization=False)
    for x in (torch.randn(1, 2, 4, 4), torch.randn(17, 2, 4, 4)):
        torch.testing.assert_close(compiled(x), convolution(x))


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_input_is_updated_in_place(decomposed):
    def function(x, y):
        x.add_(y)
        return y * 2

    program = program_of(function, torch.ones(4), torch.ones(4))
    compiled = graphpickle.compile(program.run_decompositions({}) if decomposed else program)
    whole = torch.arange(8.0)
    assert compiled(whole[::2], torch.ones(4)).tolist() == [2] * 4
    assert whole.tolist() == [1, 1, 3, 3, 5, 5, 7, 7]
    compiled(whole[:4], whole[4:])
    assert whole.tolist() == [6, 6, 10, 10, 5, 5, 7, 7]
    with pytest.warns(GraphPickleWarning, match="shares its memory"):
        compiled(whole[4:], whole[4:])


def test_branches_and_sizes_that_depend_on_data():
    def function(x, w):
        return torch.cond(w.any(), lambda: x @ x.t(), lambda: x @ (x @ x.t() @ x).t()), x.nonzero()

    compiled = graphpickle.compile(
        program_of(function, torch.ones(3, 2), torch.tensor(True), shapes=({0: Dim("n")}, None))
    )
    for flag in (True, False):
        x = torch.randn(5, 2).relu()
        torch.testing.assert_close(
            compiled(x, torch.tensor(flag)), (x @ (x if flag else x @ x.t() @ x).t(), x.nonzero())
        )


def test_integer_inputs_derived_sizes_and_programs_that_compute_nothing():
    n = Dim("n", min=2, max=8)
    program = program_of(
        lambda x, y, k: (x, y[:k], None), torch.ones(4), torch.ones(8), 3, shapes=({0: n}, {0: 2 * n}, None)
    )
    compiled = graphpickle.compile(program)
    assert [tuple(part.shape) for part in compiled(torch.ones(3), torch.ones(6), 3)[:2]] == [(3,), (3,)]
    with pytest.raises(UsageError, match="the program needs"):
        compiled(torch.ones(3), torch.ones(7), 3)
    counted = graphpickle.compile(program_of(lambda x, k: (x, k + 1), torch.ones(2), 5, shapes=(None, Dim.DYNAMIC)))
    assert counted(torch.ones(2), 7)[1] == 8
    x = torch.ones(2)
    assert graphpickle.compile(program_of(lambda x: x, x))(x) is x


def test_compiling_leaves_the_program_as_it_was():
    program = counting_program()
    before = graphpickle.dumps(program)
    compiled = graphpickle.compile(program)
    assert compiled.is_native and compiled.program is program
    assert graphpickle.dumps(program) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_autotun": True}, "Did you mean 'max_autotune'"),
        ({"max_autotune": "no"}, "such as False"),
        ({"freezing": True}, "second copy of the weights"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        graphpickle.compile(program_of(torch.t, torch.ones(2, 2)), **options)


def test_what_cannot_be_compiled_is_named(payload):
    with pytest.raises(UsageError, match=r"torch\.export\.export"):
        graphpickle.compile(counting())
    sparse = graphpickle.loads(payload).program
    sparse.constants["offset"] = sparse.constants["offset"].to_sparse()
    with pytest.raises(CompileError, match="only ordinary tensors"):
        graphpickle.compile(sparse)
    with pytest.raises(CompileError, match=r"C\+\+ compiler"):
        graphpickle.compile(program_of(torch.sin, torch.ones(2)), **{"cpp.cxx": ("no-such-compiler",)})


def test_kernels_are_not_saved_beside_a_graph_that_has_changed(payload):
    compiled = graphpickle.loads(payload)
    (node,) = compiled.program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    node.target = torch.ops.aten.tanh.default
    with pytest.raises(UnsupportedValueError, match="has changed"):
        graphpickle.dumps(compiled)
    with pytest.raises(UsageError, match=r"graphpickle\.dumps"):
        copy.deepcopy(compiled)


def test_other_compiled_things_point_to_compile(tmp_path):
    cache = graphpickle.GraphCache(tmp_path)
    for wrap in (torch.compile, cache.compile):
        for model in (counting(), counting, counting().forward):
            with pytest.raises(UnsupportedValueError, match=r"graphpickle\.compile\("):
                graphpickle.dumps(wrap(model))


def test_importing_everything_keeps_the_builtin_compile():
    names = {}
    exec("from graphpickle import *", names)
    assert "compile" not in names and "CompiledProgram" in names


@pytest.mark.sweep
def test_the_cpp_wrapper_works_too():
    data = graphpickle.dumps(graphpickle.compile(counting_program(), cpp_wrapper=True))
    compiled, model = graphpickle.loads(data, native=True), counting()
    for rows in (1, 5):
        assert_same(compiled, model, torch.randn(rows, 8))


@pytest.mark.cuda
def test_kernels_for_a_gpu_stand_beside_those_for_the_processor(payload):
    data = graphpickle.dumps(graphpickle.compile(graphpickle.loads(payload, device="cuda")))
    for device in ("cuda", "cpu"):
        compiled = graphpickle.loads(data, native=True, device=device)
        assert compiled.is_native
        assert_same(compiled, counting().to(device), torch.randn(3, 8, device=device))


BAD_INDICES = """
import sys, pytest, torch, graphpickle
served = graphpickle.load(sys.argv[1], native=True)
table, ids, last = torch.randn(10, 8), torch.arange(300).remainder(10).view(3, 100), torch.zeros(8)
for threads in (1, 3):
    torch.set_num_threads(threads)
    before = last.clone()
    with pytest.raises(RuntimeError, match="index out of bounds"):
        served(table, ids + 1, last)
    assert torch.equal(last, before)
    torch.testing.assert_close(served(table, ids, last), table[ids].sum(1))
"""


def test_an_index_out_of_range_raises_and_the_process_lives_on(tmp_path):
    def look_up(table, ids, last):
        sums = torch.nn.functional.embedding(ids, table).sum(1)
        last.copy_(sums[-1])
        return sums

    inputs = torch.randn(10, 8), torch.zeros(3, 100, dtype=torch.int64), torch.zeros(8)
    graphpickle.dump(graphpickle.compile(program_of(look_up, *inputs)), tmp_path / "a.gpk")
    run_python(BAD_INDICES, tmp_path / "a.gpk")


def test_a_model_that_is_cast_after_compiling_does_not_feed_its_kernels():
    class Scaling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.randn(8))

        def forward(self, x):
            return x * self.scale

    model, x = Scaling(), torch.randn(8)
    compiled = graphpickle.compile(torch.export.export(model, (x,)))
    model.double()
    with pytest.warns(GraphPickleWarning, match="another dtype or device"):
        assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_graph_takes_any_strides_as_the_kernels_do(mode):
    def function(x, total):
        total.add_(x)
        return x.contiguous().view(-1) + 1, x.as_strided((2, 2), x.stride()) + 1

    payload = graphpickle.dumps(graphpickle.compile(program_of(function, torch.ones(3, 3), torch.ones(3, 3))))
    for native in (True, False):
        with mode():
            x, total = torch.randn(3, 3).t(), torch.randn(3, 6)[:, ::2]
            expected_total = total.clone()
            found = graphpickle.loads(payload, native=native)(x, total)
            torch.testing.assert_close((found, total), (function(x, expected_total), expected_total))


@pytest.mark.parametrize("example", [torch.ones(3, 6)[:, ::2], torch.ones(4, 3)[1:], torch.ones(3).expand(3, 3)])
def test_strides_and_offsets_of_an_example_that_is_not_dense_are_refused(example):
    def corner(x):
        return x.as_strided((2, 2), x.stride(), x.storage_offset()) + 1

    with pytest.raises(CompileError, match=r"as_strided.*clone"):
        graphpickle.compile(program_of(corner, example))
    x = torch.randn(3, 3)
    assert torch.equal(graphpickle.compile(program_of(corner, example.clone()))(x), corner(x))
