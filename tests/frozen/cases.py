"""What the frozen payloads hold. write_missing() writes those that are missing, and replaces none.

Payloads name this module's classes, so they stay here under these names.
"""

import collections
import dataclasses
import enum
import functools
import types
import typing
import weakref
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.graph import _BoxedCodeGen
from torch.fx.tensor_type import TensorType
from torch.utils import _pytree as pytree

import graphpickle as gp
from graphpickle._codec.torch_private.triton_kernels import TableEntry
from graphpickle._torch.tensors import make_tracked
from tests.inputs.hard_graphs import CASES, Holder, via_dynamo
from tests.support.payloads import with_tables_changed

FOLDER = Path(__file__).with_name("v1")


class Colour(enum.Enum):
    RED = 1


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Point:
    x: int


class Registered(list):
    pass


pytree.register_pytree_node(Registered, lambda items: (list(items), None), lambda items, _: Registered(items))


def halved(gradient):
    return gradient / 2


def values():
    kept = {1, "a"}
    return [
        *(None, True, -0.0, 2**70, "é", b"\xff", ..., 1j, bytearray(b"a"), range(3), slice(1, 2), frozenset({2}), kept),
        *(
            collections.OrderedDict(a=1),
            collections.defaultdict(list, a=[]),
            collections.deque([1], 2),
            torch.Size([2]),
        ),
        *(torch.half, torch.device("cpu"), torch.strided, torch.channels_last, torch.per_tensor_affine, Colour.RED),
        *(Point(1), Registered([1]), types.SimpleNamespace(a=1), np.float32(2), np.arange(3), weakref.ref(kept)),
        *(
            functools.partial(F.gelu, approximate="tanh"),
            list[int] | None,
            typing.ForwardRef("Point"),
            TensorType((1,)),
        ),
    ]


def tensors():
    dense = torch.arange(16.0).reshape(4, 4)
    hooked = nn.Parameter(torch.ones(2))
    hooked.register_hook(halved)
    hooked.note = "kept"
    return [
        *(dense, dense.T[1:], dense.view(torch.int16), dense.cfloat().conj(), torch.empty(2, device="meta"), hooked),
        *(dense.to_sparse(), dense.to_sparse_bsr((2, 2)), dense.to_mkldnn(), dense.clone().as_subclass(Tagged)),
        torch.quantize_per_channel(dense, torch.ones(4), torch.zeros(4, dtype=torch.long), 0, torch.quint8),
        *(torch.nested.nested_tensor([dense[:1], dense], layout=layout) for layout in (torch.strided, torch.jagged)),
        *(make_tracked(torch.ones(1)), nn.LazyLinear(2, bias=False), torch.Generator().manual_seed(1)),
    ]


def large_tensors():
    """One for each codec, floats with and without a window of exponents, and one that spans two chunks."""
    ramp = (torch.arange(1 << 14) % 97).float()
    narrow = (ramp - 48.3).index_put((torch.tensor([5, 9000]),), torch.tensor([0.0, 1e30]))
    floats = [tensor.to(dtype) for tensor in (ramp, narrow) for dtype in (torch.float32, torch.bfloat16)]
    return [*floats, ramp.long(), torch.zeros((1 << 20) + 4, dtype=torch.uint8)]


def symbols():
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=False)
    x = mode.from_tensor(torch.empty(12, 5, 7))
    (a, b, c), u = x.shape, mode.shape_env.create_unbacked_symint()
    assert a % 4 == 0 and c == b + 2
    torch._check(u * 2 < a)
    return [x, a // b, a / b + 0.5, a > u, mode, mode.shape_env]


def program():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    args = (torch.randn(4, 3),)
    return torch.export.export(model, args, dynamic_shapes=({0: torch.export.Dim("rows", max=9)},)), args


def boxed():
    gm = fx.symbolic_trace(lambda x, *rest: x + rest[0])
    inner = fx.symbolic_trace(lambda x: -x)
    inner.graph.set_codegen(_BoxedCodeGen())
    gm.boxed = inner
    gm.kernel_constants = TableEntry("constants", {"n": 2})
    return gm, (torch.ones(1), torch.ones(1))


def padded():
    return via_dynamo(lambda x: F.gelu(F.pad(x, (1, 1))), torch.randn(3))


def described():
    class Local(nn.Module):
        def forward(self, x):
            return x * 2

    return fx.symbolic_trace(nn.Sequential(Local())), (torch.ones(1),)


def external():
    sparse = torch.eye(2).to_sparse()
    model = Holder(lambda m, x: m.layer(x), layer=nn.Linear(2, 2))
    gm = fx.symbolic_trace(model)
    gm.register_buffer("sparse", sparse)
    return gm, (torch.ones(2),)


VALUES = {build.__name__: build for build in (values, tensors, large_tensors, symbols)}
GRAPHS = {
    **{name: build for name, build in CASES.items() if name not in ("deep_chain", "flex_attention_score_mod")},
    **{build.__name__: build for build in (program, boxed, padded, described, external)},
    "normalized": lambda: (lambda gm, args: (gp.normalize(gm), args))(*padded()),
}


def results(graph, args):
    """The strided tensors among the outputs and the inputs after the call, widened so that they can be compared."""
    module = graph.module() if isinstance(graph, torch.export.ExportedProgram) else graph
    leaves = pytree.tree_leaves((module(*args), args))
    return [leaf.detach().to(torch.cdouble) for leaf in leaves if type(leaf) is torch.Tensor]


def write(name, payload):
    def without_paths(tables):  # torch's message for an assertion is the file and line that made it
        tables.facts[:] = [
            (kind, "check" if kind == "assertion" else note, *rest) for kind, note, *rest in tables.facts
        ]

    if not (FOLDER / name).exists():
        (FOLDER / name).write_bytes(with_tables_changed(payload, without_paths))


def write_missing():
    for name, build in VALUES.items():
        write(f"{name}.gpk", gp.dumps(build()))
    write("raw.gpk", gp.dumps([torch.arange(9000.0), torch.arange(3)], gp.Options(compress_weights=False)))
    for name, build in GRAPHS.items():
        graph, args = build()
        # Recorded stack traces hold the paths of the machine that wrote them.
        keeps = None if name == "stack_traces_and_tags" else lambda key: key != "stack_trace"
        options = gp.Options(None, keeps, tensors="external" if name == "external" else "real")
        write(f"{name}.gpk", gp.dumps((graph, args), options))
        state = graph.state_dict() if name == "external" else None
        write(f"{name}.expected.gpk", gp.dumps((state, [op for op, _ in gp.node_kinds(graph)], results(graph, args))))
