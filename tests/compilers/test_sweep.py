"""torch's collections and other people's models, compiled with and without a save and a load at every level.

Results, gradients, the number of compilations and the final graphs must be the same. Where the plain compiler
fails, or does not repeat its own result, there is nothing to compare with and the case is skipped.
"""

import copy

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.hop_db import hop_db
from torch.utils import _pytree as pytree

import graphpickle as gp
from tests.compilers.pipeline import LEVELS, Compiler, outcome
from tests.support.families import FAMILIES

pytestmark = pytest.mark.sweep

EVERY_NTH_OPERATOR = 12
RUNS_TEXT = ("torch.ops.higher_order.inline_asm_elementwise",)


def assert_unchanged(build, *, uses_inductor=True, **compile_arguments):
    def run(levels):
        return outcome(Compiler(levels, RUNS_TEXT, uses_inductor=uses_inductor), build, **compile_arguments)

    try:
        plain = run(())
    except Exception as error:
        if uses_inductor:  # it lacks some operators on the CPU, which the two earlier levels can still judge
            return assert_unchanged(build, uses_inductor=False, **compile_arguments)
        pytest.skip(f"the plain compiler fails: {type(error).__name__}")
    if not plain["compilations"]:
        pytest.skip("Dynamo captures no graph")
    found = gp.differences(plain, run(LEVELS))
    if found and gp.differences(plain, run(())):
        pytest.skip("the plain compiler does not repeat its result")
    assert found == []
    print("levels:", len(LEVELS) if uses_inductor else 2)


def doubled(tree):
    """The same call at another size: each tensor is twice as long in every dimension as long as the first's first."""
    tensors = [leaf for leaf in pytree.tree_leaves(tree) if torch.is_tensor(leaf) and leaf.dim()]

    def grow(tensor):
        repeats = [2 if size == tensors[0].shape[0] else 1 for size in tensor.shape]
        return tensor.detach().repeat(repeats).requires_grad_(tensor.requires_grad) if repeats else tensor

    return pytree.tree_map_only(torch.Tensor, grow, tree)


def at_two_sizes(function, call):
    """The call, and a larger one if the function takes it."""
    try:
        args, kwargs = doubled(call)
        copy.deepcopy(function)(*args, **kwargs) if isinstance(function, torch.nn.Module) else function(*args, **kwargs)
    except Exception:
        print("sizes: 1")
        return [call]
    print("sizes: 2")
    return [call, doubled(call)]


def largest(calls):
    """Sizes of 0 and 1 are never symbolic, so take the sample whose first tensor has the most others."""

    def symbolic_sizes(call):
        tensors = [leaf for leaf in pytree.tree_leaves(call) if torch.is_tensor(leaf)]
        return sum(size > 1 for size in tensors[0].shape) if tensors and tensors[0].numel() else -1

    return max(calls, key=symbolic_sizes)


def operator_case(operator, spreads_input):
    if not operator.supports_dtype(torch.float32, "cpu"):
        pytest.skip("it takes no float32")

    def build():
        with_gradients = operator.supports_autograd and "flex_attention" not in operator.name
        calls = []
        for sample in operator.sample_inputs("cpu", torch.float32, requires_grad=with_gradients):
            first = sample.input if spreads_input and isinstance(sample.input, tuple) else (sample.input,)
            calls.append(((*first, *sample.args), sample.kwargs))
        function = operator.op
        return lambda *args, **kwargs: function(*args, **kwargs), at_two_sizes(function, largest(calls[:12]))

    return build


@pytest.mark.parametrize("operator", hop_db, ids=lambda operator: operator.full_name)
def test_higher_order_operators(operator):
    assert_unchanged(operator_case(operator, spreads_input=True), dynamic=True)


@pytest.mark.parametrize("operator", op_db[::EVERY_NTH_OPERATOR], ids=lambda operator: operator.full_name)
def test_operators(operator):
    if "empty" in operator.name:
        pytest.skip("its result is whatever the memory held")
    assert_unchanged(operator_case(operator, spreads_input=False), dynamic=True)


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.formatted_name)
def test_modules(info):
    def build():
        samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
        calls = [(sample.forward_input.args, sample.forward_input.kwargs) for sample in samples]
        call = largest(calls)
        chosen = next(sample for sample, other in zip(samples, calls, strict=True) if other is call).constructor_input
        module = info.module_cls(*chosen.args, **chosen.kwargs)
        return module, at_two_sizes(module, call)

    with torch._dynamo.config.patch(allow_rnn=True):
        assert_unchanged(build, dynamic=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_model_families(name):
    def build():
        model, make_inputs = FAMILIES[name]()
        calls = [make_inputs(size) for size in (2, 3)]
        for tensor in pytree.tree_leaves(calls):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return model, calls

    assert_unchanged(build)
