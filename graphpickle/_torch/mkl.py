"""The weights that freezing packs for MKL. Their layout depends on their address, so a copy of one is wrong."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

LINEAR = "mkl._mkl_linear"


class PackedWeight(NamedTuple):
    """Two attributes of a GraphModule."""

    packed: str
    plain: str
    batch_size: int


def packed_weights(graph: fx.Graph) -> Iterator[PackedWeight]:
    for read in graph.find_nodes(op="get_attr"):
        for user in read.users:
            if len(user.args) == 5 and user.args[1] is read and str(user.target).startswith(LINEAR):
                _, _, plain, _, batch_size = user.args
                if isinstance(plain, fx.Node) and plain.op == "get_attr" and type(batch_size) is int:
                    yield PackedWeight(str(read.target), str(plain.target), batch_size)


def pack_again(module: fx.GraphModule) -> None:
    for packed, plain, batch_size in set(packed_weights(module.graph)):
        old, weight = getattr(module, packed, None), getattr(module, plain, None)
        if type(old) is torch.Tensor and old.is_mkldnn and type(weight) is torch.Tensor:
            if weight.dim() != 2 or weight.numel() > old.numel() or not 0 < batch_size < 1 << 31:
                raise ValueError("it does not fit the plain weight beside it")
            new = torch.ops.mkl._mkl_reorder_linear_weight(weight, batch_size)
            vars(new).update(vars(old))
            setattr(module, packed, new)
