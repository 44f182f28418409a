"""torch.export, skipped when nothing that the trace could read has changed."""

import copy
import functools
import logging
from collections.abc import Mapping
from typing import Any

import msgpack
import torch
from torch import nn
from torch.export import ExportedProgram

from graphpickle._codec.collector import collector_paused
from graphpickle.cache.compile.torch_private.module import CompiledModule, original
from graphpickle.cache.keys import reads
from graphpickle.cache.keys.describe import Describer, attributes, stand_ins
from graphpickle.cache.keys.environment import environment, identify, setting_text
from graphpickle.cache.keys.torch_private import state as compile_state
from graphpickle.cache.keys.torch_private import values as compile_values
from graphpickle.cache.keys.torch_private.values import Uncacheable
from graphpickle.cache.keys.variants import Variants
from graphpickle.cache.payloads import load_trusting
from graphpickle.cache.stores.store import Found, Store
from graphpickle.cache.tally import Tally
from graphpickle.errors import GraphPickleError, UsageError
from graphpickle.options import Options
from graphpickle.pickler import dumps, loads

log = logging.getLogger("graphpickle.cache")


def cached_export(
    store: Store,
    tally: Tally,
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    trusted: Any,
    options: Mapping[str, Any],
) -> ExportedProgram:
    if not isinstance(model, nn.Module):
        raise UsageError(f"a {type(model).__name__} cannot be exported. Wrap it in a torch.nn.Module.")
    if not isinstance(args, tuple):
        raise UsageError(f"args is a {type(args).__name__}. Pass a tuple of example inputs, such as (x,).")
    request = _Request(model, args, dict(kwargs or {}), options)
    label, family = identify(request.model)
    try:
        with collector_paused(), request.describe.numbering_markers():
            variants = Variants(store, "export", label, family, request.given())
    except Uncacheable as error:
        log.warning("the export of %s is not cached: %s", label, error)
        return request.export()

    def load() -> ExportedProgram | None:
        for match in variants.search(lambda probe, authentic: reads.observe(probe, request.describe, authentic)):
            try:
                program = request.restore(match.found, trusted)
            except (GraphPickleError, ValueError, TypeError, KeyError) as error:
                log.warning("an entry of %s cannot be loaded and counts as a miss: %s", label, error)
                continue
            tally.hit(label)
            return program
        return None

    with collector_paused():
        if (program := load()) is not None:
            return program
    with variants.building():
        if (program := load()) is not None:
            return program
        tally.miss(label, variants.reasons)
        watched = reads.Reads(request.describe)
        with watched.watching():
            program = request.export()
        try:
            watched.add_devices(program.graph_module)
            variants.add(watched.finish(), request.without_weights(program))
        except (Uncacheable, GraphPickleError) as error:
            log.warning("the export of %s is not cached: %s", label, error)
    return program


class _Request:
    """Export makes parameters, buffers and inputs fake, so only their outlines count. Other tensors count by value."""

    def __init__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], options: Mapping[str, Any]
    ) -> None:
        self.model, self.args, self.kwargs, self.options = model, args, kwargs, options
        self._modules = dict(model.named_modules(remove_duplicate=False))
        for path, module in list(self._modules.items()):
            if isinstance(module, CompiledModule):  # It holds its original beside its children, not among them.
                self._modules[f"{path}.<original>".lstrip(".")] = original(module)
        self.describe = Describer({id(module): f"model.{path}" for path, module in reversed(self._modules.items())})
        self._tensors = {
            f"{path}.{name}".lstrip("."): value
            for path, module in self._modules.items()
            for name, value in compile_values.module_tensors(module).items()
        }

    def export(self) -> ExportedProgram:
        return torch.export.export(self.model, self.args, self.kwargs, **self.options)

    def given(self) -> dict[str, str]:
        if unusual := compile_state.unusual_mode():
            raise Uncacheable(unusual)
        describe = self.describe
        parts = environment(describe, compiled=False)
        for namespace in (torch, nn, nn.functional):  # No probe watches what torch's own layers call.
            parts[f"what is patched into {namespace.__name__}"] = describe(sorted(stand_ins(vars(namespace)).items()))
        for name, value in self.options.items():
            if name == "dynamic_shapes":
                value = compile_values.resolve_dynamic_shapes(value, self.model, self.args, self.kwargs)
            parts[f"argument {name}"] = setting_text(value, describe)
        inputs, parts["structure of the inputs"] = compile_values.flatten_inputs(self.args, self.kwargs, describe)
        parts |= {name: self._outline(value) for name, value in inputs.items()}
        for path, module in self._modules.items():
            prefix = f"model.{path}".rstrip(".")
            weights, others = compile_values.split_module_fields(attributes(module))
            parts[f"class of {prefix}"] = describe(type(module))
            parts |= {f"{prefix}.{name}": self._outline(value) for name, value in weights.items()}
            parts |= {f"{prefix}.{name}": describe(value) for name, value in others.items()}
        tensors = [value for value in (*inputs.values(), *self._tensors.values()) if isinstance(value, torch.Tensor)]
        sharing = (compile_values.first_of_each(*tensors), compile_values.shared_memory(*tensors))
        parts["tensors that share memory"] = describe(sharing)
        return parts

    def without_weights(self, program: ExportedProgram) -> bytes:
        """The payload, and the names under which the live model has the tensors that it leaves out."""
        paths = {id(tensor): path for path, tensor in reversed(self._tensors.items())}
        bound = {name: paths.get(id(value)) for name, value in program.constants.items()}
        bare = copy.copy(program)
        bare.example_inputs = None
        compile_values.set_constants(bare, {name: v for name, v in program.constants.items() if not bound[name]})
        live = {id(tensor.untyped_storage()) for tensor in self._tensors.values()}
        for name, value in bare.constants.items():
            if isinstance(value, torch.Tensor) and id(value.untyped_storage()) in live:
                raise Uncacheable(f"its constant {name} is a view of a weight")
        if unknown := program.state_dict.keys() - self._tensors.keys():
            raise Uncacheable(f"the model has no tensor named {min(unknown)}")
        return msgpack.packb([list(program.state_dict), bound, dumps(bare, Options(tensors="external"))])

    def restore(self, found: Found, trusted: Any) -> ExportedProgram:
        names, bound, payload = msgpack.unpackb(found.body)
        state = {name: self._tensors[name] for name in names}
        program = (load_trusting if found.authentic else functools.partial(loads, trusted=trusted))(
            payload, state_dict=state
        )
        if not isinstance(program, ExportedProgram):
            raise TypeError("it holds no exported program")
        constants = {
            name: self._tensors[path] if path else program.constants[name] for name, path in dict(bound).items()
        }
        compile_values.set_constants(program, constants)
        program.example_inputs = (self.args, self.kwargs)
        return program

    def _outline(self, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            return self.describe(value)
        inner, metadata = compile_values.inner_tensors(value)
        others = {name: extra for name, extra in compile_values.extras(value).items() if name not in inner}
        outline = (*compile_values.tensor_geometry(value), value.storage_offset(), *compile_values.tensor_kind(value))
        outline += (value.is_leaf and value.grad is not None,)
        parts = [repr(outline), self.describe(type(value)), self.describe(others), self.describe(metadata)]
        return " ".join([*parts, *compile_values.shape_marks(value), *map(self._outline, inner.values())])
