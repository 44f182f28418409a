"""Making fake modes, and the settings that a saved one passes on. sympy is imported only when one is made."""

import types
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

# The settings that a new mode has unless the payload says otherwise.
_MODE_DEFAULTS = {"allow_non_fake_inputs": False, "static_shapes": True, "export": False}
_ENV_DEFAULTS = {
    "allow_scalar_outputs": True,
    "allow_dynamic_output_shape_ops": True,
    "assume_static_by_default": False,
    "specialize_zero_one": True,
    "duck_shape": True,
    "prefer_deferred_runtime_asserts_over_guards": False,
}
SHAPE_ENV = "torch.fx.experimental.symbolic_shapes.ShapeEnv"
VALUE_RANGES = "torch.utils._sympy.value_ranges.ValueRanges"


def size_identities(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Equal only for equal sizes, as long as they are kept alive. sympy shares equal expressions, but hashes slowly."""
    key, node = [], None
    try:
        for size in sizes:
            if type(size) is int:
                key.append(size)
            else:
                node = size.node
                key.append(-id(node._expr))
    except AttributeError:  # the ragged size of a real nested tensor has no expression
        return (object(),)
    key.append(0 if node is None else id(node.shape_env))  # the sizes of one tensor have one ShapeEnv
    return tuple(key)


def settings_of(mode: Any) -> list[tuple[str, bool]]:
    """The settings in which the mode and its ShapeEnv differ from the defaults."""
    found = {name: getattr(mode, name, default) for name, default in _MODE_DEFAULTS.items()}
    found["export"] = mode.fake_tensor_converter.export
    if mode.shape_env is not None:
        found.update({name: getattr(mode.shape_env.settings, name, default) for name, default in _ENV_DEFAULTS.items()})
    defaults = _MODE_DEFAULTS | _ENV_DEFAULTS
    return [(name, bool(value)) for name, value in found.items() if value != defaults[name]]


def new_shape_env(settings: dict[str, bool]) -> Any:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    chosen: dict[str, Any] = {name: settings.get(name, default) for name, default in _ENV_DEFAULTS.items()}
    return ShapeEnv(tracked_fakes=[], **chosen)


def new_fake_mode(settings: dict[str, bool]) -> FakeTensorMode:
    chosen = {name: settings.get(name, default) for name, default in _MODE_DEFAULTS.items()}
    return FakeTensorMode(shape_env=new_shape_env(settings), **chosen)


def shape_env_in(value: object) -> Any | None:
    """The ShapeEnv behind a node's example value."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return getattr(value.node, "shape_env", None)
    if isinstance(value, tuple | list | types.GeneratorType):
        return next((env for env in map(shape_env_in, value) if env is not None), None)
    if isinstance(value, torch.Tensor):
        return getattr(torch._subclasses.fake_tensor.maybe_get_fake_mode(value), "shape_env", None)
    return None
