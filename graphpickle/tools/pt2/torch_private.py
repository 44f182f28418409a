"""torch's deserializer, and the tables that go with it."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import package_pt2
from torch.utils import _pytree as pytree

FAKE_TENSOR_MAKER = "torch._export.serde.serialize._reconstruct_fake_tensor"  # it would evaluate size expressions
UNPICKLING_REFUSALS = (pickle.UnpicklingError,)

_SHOW_META = "FX_GRAPH_SHOW_META"


def is_registered_name(serialized_type_name: str) -> bool:
    return serialized_type_name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def geometry(meta: dict[str, Any]) -> tuple[torch.dtype, torch.device, tuple[int, ...], tuple[int, ...], int]:
    """The dtype, device, shape, strides and offset of a TensorMeta in JSON. A symbolic size gives its hint."""

    def number(size: dict[str, Any]) -> int:
        return int((size["as_expr"]["hint"] if "as_expr" in size else size)["as_int"])

    device = torch.device(meta["device"]["type"], meta["device"].get("index"))
    shape, stride = (tuple(map(number, meta[field])) for field in ("sizes", "strides"))
    return serialize._SERIALIZE_TO_TORCH_DTYPE[meta["dtype"]], device, shape, stride, number(meta["storage_offset"])


def build_program(document: dict[str, Any], weights: dict[str, Any], constants: dict[str, Any]) -> ExportedProgram:
    # With this setting FX would paste the file's metadata into the code that it executes.
    shows_meta = os.environ.pop(_SHOW_META, None)
    try:
        parsed = serialize._dict_to_dataclass(schema.ExportedProgram, document)
        return serialize.ExportedProgramDeserializer().deserialize(parsed, weights, constants)
    finally:
        if shows_meta is not None:
            os.environ[_SHOW_META] = shows_meta


def write_programs(programs: dict[str, ExportedProgram], file: BinaryIO) -> None:
    """What torch.export.save does, which takes only one program."""
    package_pt2(file, exported_programs=programs)


def set_example_inputs(program: ExportedProgram, inputs: Any) -> None:
    program._example_inputs = inputs  # the public setter reorders keywords, which torch's own reader does not


def unpickle_object(record_name: str, data: bytes) -> object:
    return torch._C._pickle_load_obj(data) if record_name.startswith("custom_obj_") else pickle.loads(data)


@contextlib.contextmanager
def making_fakes_with(make: Callable[[bytes, bool], torch.Tensor]) -> Iterator[None]:
    """torch's own function works only in the middle of its deserializer."""
    own, serialize._reconstruct_fake_tensor = serialize._reconstruct_fake_tensor, make  # type: ignore[assignment]
    try:
        yield
    finally:
        serialize._reconstruct_fake_tensor = own
