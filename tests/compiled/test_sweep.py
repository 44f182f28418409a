"""Kernels against their graph, on programs that others wrote: torch's operator and module samples, and whole models.

In each, one size of the example is dynamic wherever it occurs, and calls set it to 0, 1, 2, 3 and a large size.
"""

import functools
import warnings
import zlib

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import graphpickle
from tests.compiled.agreement import assert_same_outcome, both_routes, outcome_of_compiled
from tests.compiled.models import Function
from tests.support.families import FAMILIES

pytestmark = pytest.mark.slow

SIZES = (0, 1, 2, 3, 67)
OPERATORS, MODULES = 124, 24
MODELS = ("bert", "llama", "resnet", "mlp_mixer")


def program_on_tensors(module, args, kwargs):
    """The program, which takes just the tensors among the arguments, or None if it has no dynamic size or is random."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = [leaf.detach().clone() for leaf in leaves if torch.is_tensor(leaf)]
    size = next((length for tensor in tensors for length in tensor.shape if length > 1), None)

    class Flat(Function):
        def forward(self, *given):
            given = iter(given)
            args, kwargs = structure.unflatten([next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves])
            return self.function(*args, **kwargs)

    shapes = tuple({dim: Dim.AUTO for dim, length in enumerate(tensor.shape) if length == size} for tensor in tensors)
    try:
        program = torch.export.export(Flat(module), tuple(tensors), dynamic_shapes=(shapes,))
    except Exception:
        return None
    # A module is in evaluation mode, where it draws no random numbers.
    is_random = not isinstance(module, torch.nn.Module) and any(is_unpredictable(n.target) for n in program.graph.nodes)
    # `compile` refuses to change the shape of an input.
    is_refused = any(torch.Tag.inplace_view in getattr(node.target, "tags", ()) for node in program.graph.nodes)
    return program if any(map(any, dynamic_dimensions(program))) and not is_random and not is_refused else None


def is_unpredictable(operator):
    # For an empty batch, torch's own multilabel_margin_loss never writes its result.
    is_uninitialized = any(name in str(operator) for name in ("empty", "resize", "multilabel_margin_loss"))
    return is_uninitialized or torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


def dynamic_dimensions(program):
    inputs = [node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    return [[type(size) is not int and not size.node.expr.is_number for size in n.meta["val"].shape] for n in inputs]


def resized(tensor, are_dynamic, size):
    for dim, is_dynamic in enumerate(are_dynamic):
        if is_dynamic:
            tensor = tensor.index_select(dim, torch.arange(size) % tensor.shape[dim])
    # Repeated values would tie in a sort, where either order is right.
    return tensor * (1 - torch.rand(tensor.shape) / 8) if tensor.is_floating_point() else tensor


def assert_agrees(program):
    torch.manual_seed(0)
    kernels, graph = both_routes(program)
    assert kernels.is_native
    served, examples = set(), list(zip(program.example_inputs[0], dynamic_dimensions(program), strict=True))
    for size in SIZES:
        inputs = [resized(*pair, size) for pair in examples]
        expected = outcome_of_compiled(graph, inputs)
        try:
            found = outcome_of_compiled(kernels, inputs)
            served.add(size)
        except graphpickle.GraphPickleWarning:  # it was about to run the graph
            assert size != 1 or expected.error, "a size of 1 has no kernels"
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", graphpickle.GraphPickleWarning)
                found = outcome_of_compiled(kernels, inputs)
        assert_same_outcome(found, expected, rtol=1e-3, atol=1e-3)
    assert served & {2, 3, 67}


def shuffled(entries, name_of):
    return sorted(entries, key=lambda entry: zlib.crc32(name_of(entry).encode()))


def operator_programs():
    """Every third is updated in place, and every fourth is on integers, where the operator allows that."""
    from torch.testing._internal.common_methods_invocations import op_db

    for number, entry in enumerate(shuffled(op_db, lambda entry: entry.full_name)):
        wanted = (torch.int64, torch.float32) if number % 4 == 0 else (torch.float32, torch.int64)
        dtype = next((dtype for dtype in wanted if dtype in entry.supported_dtypes("cpu")), None)
        function = (number % 3 == 0 and entry.inplace_variant) or entry.op
        samples = list(entry.sample_inputs("cpu", dtype)) if dtype else []
        yield entry.full_name, [(function, (sample.input, *sample.args), sample.kwargs) for sample in samples]


def module_programs():
    from torch.testing._internal.common_modules import module_db

    for entry in shuffled(module_db, lambda entry: entry.name):
        samples = entry.module_inputs_func(entry, "cpu", torch.float32, False, training=False)
        if not entry.is_lazy:
            parts = [(sample.constructor_input, sample.forward_input) for sample in samples if sample.forward_input]
            calls = [
                (entry.module_cls(*made.args, **made.kwargs).eval(), call.args, call.kwargs) for made, call in parts
            ]
            yield entry.name, calls


class Programs:
    """Of each entry, the first of its largest samples that exports. Entries that have none are passed over."""

    def __init__(self, entries):
        self._entries, self._found = entries(), []

    def __getitem__(self, number):
        while len(self._found) <= number:
            torch.manual_seed(0)
            name, calls = next(self._entries)
            largest = sorted(calls, key=lambda call: -sum(map(rank_of, pytree.tree_leaves(call[1:]))))[:2]
            if program := next(filter(None, (program_on_tensors(*call) for call in largest)), None):
                self._found.append((name, program))
        name, program = self._found[number]
        print(name)
        return program


def rank_of(value):
    return sum(length > 1 for length in value.shape) if torch.is_tensor(value) and value.numel() else 0


programs_from = functools.cache(Programs)


def first_few_in_every_run(count, few):
    return [pytest.param(number, marks=() if number < few else pytest.mark.sweep) for number in range(count)]


@pytest.mark.parametrize("number", first_few_in_every_run(OPERATORS, 3))
def test_an_operator(number):
    assert_agrees(programs_from(operator_programs)[number])


@pytest.mark.parametrize("number", first_few_in_every_run(MODULES, 1))
def test_a_module(number):
    assert_agrees(programs_from(module_programs)[number])


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_a_model(name):
    model, make_inputs = FAMILIES[name]()
    assert_agrees(program_on_tensors(Tensors(model), *make_inputs(5)))


class Tensors(Function):
    """Without the model's own class of output, which a load would have to trust."""

    def forward(self, *args, **kwargs):
        return pytree.tree_leaves(self.function(*args, **kwargs))
