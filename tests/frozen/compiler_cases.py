"""Objects that use the tags of the features "compiler_values" and "native", and the writing of their payloads.

`python -m tests.frozen.compiler_cases` writes those that are missing. One that exists is never written again.
"""

import functools
import hashlib
import types
from pathlib import Path

import numpy as np
import torch
from torch import fx
from torch._inductor.standalone_compile import AOTCompiledArtifact
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import graphpickle as gp
from tests.compilers.ranks import as_rank, grid

FOLDER = Path(__file__).parent / "compilers"


class Ratio:
    def __init__(self, top, bottom):
        self.top, self.bottom = top, bottom

    def __repr__(self):
        return f"({self.top} / {self.bottom})"


class Guarded:
    def __init__(self, number):
        self.number = number


class Note:
    def __init__(self, text):
        self.text = text


class Pickler(gp.GraphPickler):
    def reducer_override(self, obj):
        return (Guarded, (obj.number,)) if type(obj) is Guarded else NotImplemented


gp.register_type(Ratio, lambda ratio: (ratio.top, ratio.bottom), lambda parts: Ratio(*parts))


def policy():
    return torch.utils.checkpoint.noop_context_fn()


def values():
    array, scaled = np.arange(6.0).reshape(2, 3), functools.partial(torch.add, alpha=2)
    scaled.scale = 3
    schema = torch.ops.aten.add_.Tensor._schema
    return [array, array.T[::-1], scaled, schema, Guarded(4), torch._to_functional_tensor(torch.ones(2))]


def graph():
    from torch._dynamo.utils import numpy_method_wrapper

    built = fx.Graph()
    total = built.call_function(numpy_method_wrapper("sum"), (built.placeholder("x"),))
    total.meta["note"] = Note("kept")
    built.output(built.call_function(torch.mul, (total, Ratio(1, 2))))
    gm = fx.GraphModule({}, built)
    gm.meta["_checkpoint_context_fn"] = policy
    return gm


def ranks():
    """Needs a process group of four."""
    mesh = grid()
    built = fx.Graph()
    name = mesh["tp"].get_group().group_name
    reduced = built.call_function(torch.ops._c10d_functional.all_reduce.default, (built.placeholder("x"), "sum", name))
    built.output(built.call_function(collectives.wait_tensor, (reduced,)))
    tensor = DTensor.from_local(torch.arange(4.0), mesh, [Replicate(), Shard(0)])
    return [tensor, mesh["dp"].get_group(), Partial("avg"), fx.GraphModule({}, built)]


def captured(function, argument):
    graphs = []
    torch.compile(function, backend=lambda gm, inputs: graphs.append(gm) or gm, fullgraph=True)(argument)
    return graphs[0]


def examples():
    """Needs a process group of four."""
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=torch.jagged)
    nested = captured(lambda x: x.sin(), jagged).graph.find_nodes(op="placeholder")[-1].meta["example_value"]
    mesh = grid()
    torch.distributed.device_mesh._register_distributed_opaque_types()
    return [nested, torch._library.fake_class_registry.maybe_to_fake_obj(nested._values.fake_mode, mesh)]


def region():
    """Real code would hold the paths of the machine that compiled it, and run on one torch alone."""
    return AOTCompiledArtifact(types.SimpleNamespace(serialize=lambda: "no code"))


def gradients():
    weights = [torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)) for _ in range(2)]
    weights[0].grad_dtype, weights[1].grad_dtype = torch.float32, None
    return weights


def pinned():
    """Needs to be rank 0 of four."""
    return fx.symbolic_trace(lambda x: x.chunk(4)[0])


def labelled():
    layer = torch.nn.ReLU()
    layer.__codegen__ = ["main"]
    return layer


class Irreps(tuple):
    """Like e3nn's, its constructor parses text, and it has a length of its own."""

    def __new__(cls, text):
        return super().__new__(cls, text.split("+"))

    def __len__(self):
        raise NotImplementedError


def subclassed():
    noted = Irreps("0e+1o")
    noted.note = [1]
    return [noted, noted, Irreps("2e")]


def main():
    with as_rank(0, 4):
        for build in (values, graph, ranks, examples, region, gradients, pinned, labelled, subclassed):
            if not (path := FOLDER / f"{build.__name__}.gpk").exists():
                Pickler.dump(build(), path)
    sums = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(FOLDER.glob("*.gpk"))]
    (FOLDER / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    from tests.frozen import compiler_cases  # so that its classes are saved under this module's name

    compiler_cases.main()
