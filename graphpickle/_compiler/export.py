"""What caching an export needs to know of modules, inputs and programs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def split_module_fields(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's weights, and its other attributes, which include its children."""
    others = dict(fields)
    weights = {**others.pop("_parameters"), **others.pop("_buffers")}
    others["_modules"] = tuple(others["_modules"].items())
    others["_weights"] = (tuple(fields["_parameters"]), tuple(fields["_buffers"]))
    return weights, others


def set_constants(program: torch.export.ExportedProgram, constants: dict[str, Any]) -> None:
    program._constants = constants


def module_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A module's own parameters, buffers and plain tensor attributes."""
    fields = {**vars(module), **module._parameters, **module._buffers}
    return {name: value for name, value in fields.items() if isinstance(value, torch.Tensor)}


def flatten_inputs(args: Any, kwargs: Any, describe: Callable[[object], str]) -> tuple[dict[str, Any], str]:
    """The leaves by name, and a description of the containers around them."""

    def structure(spec: Any) -> Any:
        return spec.type, spec.context, [structure(child) for child in spec.children()]

    leaves, spec = pytree.tree_flatten((args, kwargs))
    return {f"input {index}": leaf for index, leaf in enumerate(leaves)}, describe(structure(spec))


def resolve_dynamic_shapes(shapes: Any, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    """The helpers that collect shapes by tensor identity, as the plain structure that they stand for."""
    helpers = (torch.export.ShapesCollection, torch.export.AdditionalInputs)
    return shapes.dynamic_shapes(model, args, kwargs) if isinstance(shapes, helpers) else shapes
