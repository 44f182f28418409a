"""Payloads written under one torch and read under another. scripts/check_torch_versions.sh runs this."""

import sys
import warnings
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import graphpickle as gp
from benchmarks import workloads
from tests.inputs.hard_graphs import CASES
from tests.support.round_trips import TRUSTED, behaviour


def exported_program():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)).eval()
    args = (torch.randn(3, 4),)
    return torch.export.export(model, args, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)), args


def tensors_of(graph, args):
    module = graph.module() if isinstance(graph, torch.export.ExportedProgram) else graph
    leaves = pytree.tree_leaves(behaviour(module, args))
    return [
        leaf.detach()
        for leaf in leaves
        if type(leaf) is torch.Tensor and leaf.layout == torch.strided and leaf.element_size() > 1
    ]


def write(folder):
    builders = {
        **CASES,
        "program": exported_program,
        "llama": lambda: workloads.llama_dynamo(2),
        "conv": workloads.conv_stack,
    }
    (folder / torch.__version__).mkdir()
    for name, build in builders.items():
        graph, args = build()
        saved = gp.dumps((graph, args))
        gp.dump((saved, gp.node_kinds(graph), tensors_of(graph, args)), folder / torch.__version__ / name)


def read(folder):
    wrong = 0
    for writer in sorted(folder.iterdir()):
        same, notes = 0, []
        for path in sorted(writer.iterdir()):
            saved, kinds, expected = gp.load(path)
            try:
                graph, args = gp.loads(saved, trusted=TRUSTED)
                assert [op for op, _ in gp.node_kinds(graph)] == [op for op, _ in kinds]
                torch.testing.assert_close(tensors_of(graph, args), expected, equal_nan=True)
                same += 1
            except gp.MissingNameError as error:
                notes.append(f"  {path.name} is refused: {error}")
            except Exception as error:
                wrong += 1
                notes.append(f"  {path.name} FAILS: {type(error).__name__}: {str(error)[:300]}")
        print(
            f"written by {writer.name}, read by {torch.__version__}: {same} of {same + len(notes)} agree",
            *notes,
            sep="\n",
        )
    return wrong


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", gp.MetadataWarning)
    sys.exit({"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2])))
