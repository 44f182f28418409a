"""torch's own compiler, with a save and a load put into its path at up to three levels.

The compiler carries on with the loaded graph, in its own fake mode. By default Inductor calls ATen's kernels and
builds none of its own, which leaves all of its passes and its wrapper code in place at a fraction of the cost.
"""

import contextlib
import dataclasses
import warnings
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.debugging import aot_eager
from torch._inductor import compile_fx, config
from torch.utils import _pytree as pytree

import graphpickle as gp

LEVELS = ("dynamo", "aot", "post_grad")
NO_CACHES = {"fx_graph_cache": False, "fallback_random": True, "compile_threads": 1}


def reloaded(gm, inputs, trusted=()):
    """The graph after a save and a load, which must need no other trust, warn of nothing and differ in nothing."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", gp.MetadataWarning)
        loaded = gp.loads(gp.dumps(gm), mode_of(gm, inputs), real_constants=True, trusted=trusted)
    found = gp.differences(gm, loaded)
    assert not found, found
    return loaded


def mode_of(gm, inputs):
    """Dynamo's example values are of the mode that it traced with, which is not the one that its backend is given."""
    examples = [node.meta.get("example_value") for node in gm.graph.nodes]
    modes = [torch._subclasses.fake_tensor.maybe_get_fake_mode(leaf) for leaf in pytree.tree_leaves(examples)]
    return next((mode for mode in modes if mode is not None), None) or torch._guards.detect_fake_mode(inputs)


def branch_on_a_size(gm):
    """Add a guard, as a lowering does when it picks a kernel."""
    for node in gm.graph.find_nodes(op="placeholder"):
        size = node.meta.get("val")
        if isinstance(size, torch.SymInt) and size.node.has_hint():
            return bool(size % 4 == 0)


@dataclasses.dataclass
class Compiler:
    """A backend for torch.compile. With no levels it is the plain compiler."""

    levels: tuple[str, ...] = ()
    trusted: tuple = ()
    builds_kernels: bool = False
    uses_inductor: bool = True
    compilations: int = 0
    final_code: list[str] = dataclasses.field(default_factory=list)

    def through(self, level, gm, inputs):
        return reloaded(gm, inputs, self.trusted) if level in self.levels else gm

    def __call__(self, gm, inputs):
        self.compilations += 1
        gm = self.through("dynamo", gm, inputs)
        if self.uses_inductor:
            return compile_fx.compile_fx(gm, inputs, inner_compile=self.compile_aten)
        return aot_eager(gm, inputs, fw_compiler=self.run_aten, bw_compiler=self.run_aten)

    def run_aten(self, gm, inputs):
        gm = self.through("aot", gm, inputs)
        branch_on_a_size(gm)
        self.final_code.append(gm.code)
        return make_boxed_func(gm)

    def compile_aten(self, gm, inputs, **arguments):
        lowering = compile_fx.GraphLowering

        def lower(post_grad, *args, **kwargs):
            post_grad = self.through("post_grad", post_grad, inputs)
            branch_on_a_size(post_grad)
            self.final_code.append(post_grad.code)
            return lowering(post_grad, *args, **kwargs)

        with mock.patch.object(compile_fx, "GraphLowering", lower):
            return compile_fx.compile_fx_inner(self.through("aot", gm, inputs), inputs, **arguments)

    @contextlib.contextmanager
    def active(self):
        torch._dynamo.reset()
        with (
            config.patch({**NO_CACHES, "fallback_by_default": not self.builds_kernels}),
            torch._functorch.config.patch(enable_autograd_cache=False),
            torch.random.fork_rng(devices=[]),
        ):
            yield self


def detached(tree):
    return [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in pytree.tree_leaves(tree)]


def results_of(function, args, kwargs, parameters=()):
    """Outputs, the inputs after the call, and gradients."""
    torch.manual_seed(0)
    outputs = function(*args, **kwargs)
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    leaves = [tensor for tensor in (*inputs, *parameters) if tensor.requires_grad and tensor.is_leaf]
    losses = [leaf.real.sum() for leaf in pytree.tree_leaves(outputs) if torch.is_tensor(leaf) and leaf.requires_grad]
    gradients = torch.autograd.grad(sum(losses), leaves, allow_unused=True) if losses and leaves else ()
    return detached((outputs, inputs, gradients))


def outcome(compiler, build, **compile_arguments):
    """What comes of compiling and calling. `build()` returns a function or module, and its calls as (args, kwargs)."""
    with compiler.active():
        torch.manual_seed(0)
        function, calls = build()
        parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        compiled = torch.compile(function, backend=compiler, **compile_arguments)
        results = [results_of(compiled, args, kwargs, parameters) for args, kwargs in calls]
    return {"results": results, "compilations": compiler.compilations, "code": compiler.final_code}


def assert_compiles_the_same(build, levels=LEVELS, *, trusted=(), builds_kernels=False, **compile_arguments):
    plain = outcome(Compiler(builds_kernels=builds_kernels), build, **compile_arguments)
    assert plain["compilations"]
    found = gp.differences(plain, outcome(Compiler(levels, trusted, builds_kernels), build, **compile_arguments))
    assert not found, found
    return plain
