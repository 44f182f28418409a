"""Payloads with the feature "compiled_programs". `python -m tests.frozen.compiled_cases` writes those that are missing.

Built libraries would hold the paths of the machine that compiled them. So the real kernels here only call torch, and
the others are stand-ins for machines that do not exist.
"""

import hashlib
from pathlib import Path

import torch

import graphpickle as gp
from graphpickle.compiled.kernels import KernelSet
from tests.compiled.models import counting_program

FOLDER = Path(__file__).parent / "compiled"


def linear():
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.ones(1)})
    return gp.compile(torch.export.export(model, (torch.ones(3, 2),), dynamic_shapes=({0: torch.export.Dim("rows")},)))


def two_machines():
    program = counting_program()
    program.state_dict["first.weight"].data.copy_(torch.eye(8))
    kernel_sets = [KernelSet({"torch": version, "devices": "cpu"}, lambda: b"no code") for version in ("0.1", "0.2")]
    return gp.CompiledProgram(lambda: program, program.module_call_graph[0].signature, kernel_sets)


def main():
    FOLDER.mkdir(exist_ok=True)
    for build in (linear, two_machines):
        if not (path := FOLDER / f"{build.__name__}.gpk").exists():
            gp.dump(build(), path, gp.Options(node_metadata_key_filter=lambda key: key != "stack_trace"))
    sums = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(FOLDER.glob("*.gpk"))]
    (FOLDER / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    main()
