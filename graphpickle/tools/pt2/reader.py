"""The steps from an archive to its programs."""

from typing import BinaryIO, NamedTuple

import torch
from torch.export import ExportedProgram

from graphpickle._targets.trust import Trust
from graphpickle._torch.tensors import is_fake
from graphpickle.errors import ConversionError
from graphpickle.options import Limits, Options
from graphpickle.pickler import Trusted, dumps, loads
from graphpickle.tools.pt2.archive import Archive, Records
from graphpickle.tools.pt2.containers import Containers
from graphpickle.tools.pt2.graphs import check_program
from graphpickle.tools.pt2.torch_private import build_program, set_example_inputs
from graphpickle.tools.pt2.values import Values


class Contents(NamedTuple):
    programs: dict[str, ExportedProgram]
    aoti_models: list[str]  # the names of what was not read
    other_files: list[str]


def read_pt2(
    file: BinaryIO, name: str, limits: Limits, trusted: Trusted, *, plain_containers: bool, runs_code: bool
) -> Contents:
    """All of an archive's programs. `runs_code` skips the checks, and lets the file do what it likes."""
    archive, trust = Archive(file, name, limits), Trust(trusted)
    if not archive.programs():
        kind = "is an AOTInductor package: it holds compiled code, and" if archive.aoti_models() else "holds"
        raise ConversionError(
            f"{name} {kind} no exported program", remedy="Pass the file that torch.export.save writes of the model."
        )
    values = Values(archive, trust, runs_code=runs_code)

    def read(records: Records) -> ExportedProgram:
        document = archive.read_json(records.graph)
        containers = Containers(trust, plain=plain_containers, runs_code=runs_code)
        containers.prepare(document)
        if runs_code:
            trust.import_packages_until(lambda: False)  # they may register its operators
        else:
            check_program(document, trust, limits)
        program = build_program(document, values.tensors(records.weights), values.tensors(records.constants))
        plain_spec = program.call_spec.in_spec if containers.has_replaced else None
        set_example_inputs(program, values.example_inputs(records.example_inputs, plain_spec))
        return program if runs_code else _through_a_payload(program, trusted, limits)

    programs = {key: read(records) for key, records in archive.programs().items()}
    return Contents(programs, archive.aoti_models(), archive.other_files())


def _through_a_payload(program: ExportedProgram, trusted: Trusted, limits: Limits) -> ExportedProgram:
    """Applies every rule of a load. The weights are bound again as they are, so this copies none."""
    weights = program.state_dict
    if any(isinstance(weight, torch.Tensor) and is_fake(weight) for weight in weights.values()):
        return loads(dumps(program, Options(compress_weights=False)), trusted=trusted, limits=limits)
    payload = dumps(program, Options(tensors="external", compress_weights=False))
    return loads(payload, state_dict=weights, trusted=trusted, limits=limits)
