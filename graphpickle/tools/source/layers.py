"""The constructor call that makes a layer, worked out from its attributes.

The call is only a first guess. It is tried on the meta device, and whatever differs from the layer is written out too.
"""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from graphpickle._targets.names import stable_name
from graphpickle._torch.modules import declared_class
from graphpickle.tools.source.text import Code, Text, Unwritable
from graphpickle.tools.source.torch_private.modules import attributes_of, buffers_of, children_of, parameters_of

_MISSING = object()


def _transformer_layer(layer: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer) -> dict[str, object]:
    attention = layer.self_attn
    return {
        "d_model": attention.embed_dim,
        "nhead": attention.num_heads,
        "dim_feedforward": layer.linear1.out_features,
        "dropout": attention.dropout,
        "layer_norm_eps": layer.norm1.eps,
        "batch_first": attention.batch_first,
        "bias": layer.linear1.bias is not None,
    }


# Arguments that a layer does not keep under their own names.
_RENAMED: dict[type, Callable[[Any], dict[str, object]]] = {
    nn.MultiheadAttention: lambda layer: {
        "bias": layer.in_proj_bias is not None,
        "add_bias_kv": layer.bias_k is not None,
    },
    nn.TransformerEncoderLayer: _transformer_layer,
    nn.TransformerDecoderLayer: _transformer_layer,
    nn.TransformerEncoder: lambda stack: {"encoder_layer": stack.layers[0]},
    nn.TransformerDecoder: lambda stack: {"decoder_layer": stack.layers[0]},
    nn.Transformer: lambda whole: {"custom_encoder": whole.encoder, "custom_decoder": whole.decoder},
    nn.AdaptiveLogSoftmaxWithLoss: lambda layer: {"cutoffs": layer.cutoffs[:-1]},
    nn.PReLU: lambda layer: {"init": 0.25},
    nn.RNN: lambda layer: {"mode": _MISSING, "proj_size": _MISSING},
    nn.GRU: lambda layer: {"mode": _MISSING, "proj_size": _MISSING},
    nn.LSTM: lambda layer: {"mode": _MISSING},
}
if hasattr(nn, "LinearCrossEntropyLoss"):
    _RENAMED[nn.LinearCrossEntropyLoss] = lambda loss: {
        "in_features": loss.linear.in_features,
        "bias": loss.linear.bias is not None,
    }


class Construction(NamedTuple):
    code: str
    probe: nn.Module
    """What the code makes, on the meta device."""


def construct(text: Text, layer: nn.Module) -> Construction:
    cls = declared_class(layer)
    spelled: dict[str, object] = {}
    values: dict[str, object] = {}
    failure = f"{stable_name(cls)} cannot be made again from its attributes"
    with trial(failure, "cpu"):
        arguments = _arguments(layer, cls)
    for name, value in arguments.items():
        if isinstance(value, nn.Module):
            code, values[name] = construct(text, value)
            spelled[name] = Code(code)
        else:
            spelled[name] = values[name] = value
    code = text.call(text.reference(cls), **spelled)
    # Quantized layers pack their weights as they are made, which takes real memory.
    with trial(failure, "cpu" if is_quantized(layer) else "meta"):
        return Construction(code, cls(**values))


@contextlib.contextmanager
def trial(failure: str, device: str = "meta") -> Iterator[None]:
    """Run a layer's own code without a trace: no memory, no random numbers, no warnings."""
    try:
        with torch.device(device), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:  # A constructor may refuse with anything.
        raise Unwritable(f"{failure} ({error})") from error


def is_quantized(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.ao.nn.") and ".quantized." in type(layer).__module__


def _arguments(layer: nn.Module, cls: type) -> dict[str, object]:
    """The keywords for the constructor, less those that have their default value."""
    parameters = dict(inspect.signature(nn.RNNBase if issubclass(cls, nn.RNNBase) else cls).parameters)
    known = {**attributes_of(layer), **children_of(layer), **parameters_of(layer), **buffers_of(layer)}
    if "bias" in parameters and not isinstance(known.get("bias"), bool) and hasattr(layer, "bias"):
        known["bias"] = (layer.bias() if is_quantized(layer) and callable(layer.bias) else layer.bias) is not None
    dtypes = {tensor.dtype for tensor in layer.parameters()}
    if dtypes in ({torch.float16}, {torch.bfloat16}, {torch.float64}) and not is_quantized(layer):
        known.setdefault("dtype", dtypes.pop())
    known.update(_RENAMED[cls](layer) if cls in _RENAMED else {})
    if cls is nn.RNN:
        parameters["nonlinearity"] = inspect.Parameter("nonlinearity", inspect.Parameter.KEYWORD_ONLY, default="tanh")
    arguments = {}
    for name, parameter in parameters.items():
        value = known.get(name, _MISSING)
        if (
            value is _MISSING
            or isinstance(value, torch.Tensor)
            or parameter.kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        ):
            continue
        if not same(value, parameter.default):
            arguments[name] = value
    return arguments


def same(first: Any, second: Any) -> bool:
    """Whether two attributes are equal constants of one type."""
    if type(first) is not type(second) or isinstance(first, torch.Tensor):
        return False
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, dict):
        return same(list(first.items()), list(second.items()))
    return first is second or (first == second) is True
