"""The fused recurrent cells of CUDA, and the whole layers of cuDNN and oneDNN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphpickle._devices.backends import backend_of
from graphpickle._devices.rules import recurrence
from graphpickle._devices.rules.building import (
    Arguments,
    LaidOut,
    Result,
    RuleSet,
    Size,
    StandIn,
    Value,
    aten,
    builder_of,
    cast_like,
    saved,
    size,
    total,
    widened,
)
from graphpickle._devices.rules.recurrence import GRU, LSTM, RELU, TANH, Gradients, State, Sweep, Weights
from graphpickle.errors import DeviceError

RULES = RuleSet()

_LAYERS = {RELU: aten.rnn_relu, TANH: aten.rnn_tanh, LSTM: aten.lstm, GRU: aten.gru}
_MAX_UNROLLED_STEPS = 4096  # over all layers; each takes some fifty nodes, and a payload can claim any length


def _column_sums(tensor: Value, wanted: bool) -> Value | None:
    return aten.sum.dim_IntList(tensor, [0]) if wanted else None


@RULES.add("cuda", "_thnn_fused_lstm_cell")
def _lstm_cell(input_gates: Value, hidden_gates: Value, cell: Value, *biases: Value | None) -> Result:
    results = recurrence.lstm_step(total(widened(input_gates), hidden_gates, *biases), cell)
    return [cast_like(result, cell) for result in results]


@RULES.add("cuda", "_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    hidden_grad: State, cell_grad: State, old_cell: Value, cell: Value, workspace: Value, has_bias: bool
) -> tuple[Value, Value, Value | None]:
    gates, cell = recurrence.lstm_step_backward(hidden_grad, cell_grad, old_cell, cell, workspace)
    return gates, cell, _column_sums(gates, has_bias)


@RULES.add("cuda", "_thnn_fused_lstm_cell_backward")
def _lstm_cell_backward_by_input(*args: Any) -> Result:
    gates, cell, bias = _lstm_cell_backward(*args)
    return gates, gates, cell, bias, bias


@RULES.add("cuda", "_thnn_fused_gru_cell")
def _gru_cell(input_gates: Value, hidden_gates: Value, hidden: Value, input_bias: Value, hidden_bias: Value) -> Result:
    results = recurrence.gru_step(
        total(widened(input_gates), input_bias), total(widened(hidden_gates), hidden_bias), hidden
    )
    return [cast_like(result, hidden) for result in results]


@RULES.add("cuda", "_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Value, workspace: Value, has_bias: bool) -> Result:
    input_gates, hidden_gates, hidden = recurrence.gru_step_backward(grad, workspace)
    return input_gates, hidden_gates, hidden, _column_sums(input_gates, has_bias), _column_sums(hidden_gates, has_bias)


class Network(NamedTuple):
    """A stack of recurrent layers, as cuDNN takes it. The states have a row for each layer and direction."""

    x: Value
    weights: Sequence[Value]
    hidden: State
    cell: State
    mode: int
    layers: int
    directions: int
    has_projection: bool = False
    batch_first: bool = False
    batches: Sequence[Size] = ()  # given if `x` is packed
    dropout: float = 0.0
    reverse: bool = False  # of a single direction

    def forward(self) -> tuple[Value, State, State]:
        has_layers = backend_of(builder_of(self.x).destination).has_recurrent_layers
        can_unroll = not self.dropout and 0 < self._length() * self.layers <= _MAX_UNROLLED_STEPS
        if self.batches or (can_unroll and not has_layers):
            sweeps, outputs = self._unroll()
            cell = _stacked([sweep.cell for sweep in sweeps])
            return self._unpacked(outputs), _stacked([sweep.hidden for sweep in sweeps]), cell
        results = _LAYERS[self.mode].input(
            self._in_time_order(self.x),
            [self.hidden, self.cell] if self.mode == LSTM else self.hidden,
            list(self.weights),
            self._has_biases(),
            self.layers,
            self.dropout,
            True,  # cuDNN keeps what a backward pass needs only in training; there is no dropout otherwise
            self.directions == 2,
            self.batch_first,
        )
        return self._in_time_order(results[0]), results[1], results[2] if self.mode == LSTM else None

    def backward(
        self, outputs_grad: State, hidden_grad: State, cell_grad: State
    ) -> tuple[Value, State, State, list[Value]]:
        """The forward pass is run again, since what the backend kept of it is in a layout of its own."""
        sweeps, _ = self._unroll()
        grad = None if outputs_grad is None else self._packed(outputs_grad)
        by_sweep: list[Gradients] = []
        for first in reversed(range(0, len(sweeps), self.directions)):
            halves = None if grad is None else aten.chunk.default(grad, self.directions, 1)
            layer = []
            for index in range(first, first + self.directions):
                own = None if halves is None else halves[index - first]
                layer.append(sweeps[index].backward(own, _row(hidden_grad, index), _row(cell_grad, index)))
            grad = total(*(grads.inputs for grads in layer))
            by_sweep = layer + by_sweep
        assert grad is not None  # there is at least one layer
        hidden, cell = _stacked([grads.hidden for grads in by_sweep]), _stacked([grads.cell for grads in by_sweep])
        weights = [getattr(grads.weights, name) for grads in by_sweep for name in self._weight_names()]
        return self._unpacked(grad), hidden, cell, weights

    def _has_biases(self) -> bool:
        return len(self.weights) >= 4 * self.layers * self.directions

    def _weight_names(self) -> list[str]:
        """Which weights each direction of a layer has."""
        biases = ["input_bias", "hidden_bias"] if self._has_biases() else []
        return ["input", "hidden", *biases, *(["projection"] if self.has_projection else [])]

    def _in_time_order(self, tensor: Value) -> Value:
        return aten.flip.default(tensor, [0]) if self.reverse else tensor

    def _length(self) -> int:
        """Negative if it is unknown."""
        example = saved(self.x)
        return len(self.batches) or (example.shape[int(self.batch_first)] if example else -1)

    def _unroll(self) -> tuple[list[Sweep], Value]:
        if self.dropout or not 0 < self._length() * self.layers <= _MAX_UNROLLED_STEPS:
            raise DeviceError(
                f"it has to be unrolled, which takes a fixed sequence length in the saved metadata, "
                f"at most {_MAX_UNROLLED_STEPS} steps over all layers, and no dropout"
            )
        batches = self.batches or [size(self.x, int(not self.batch_first))] * self._length()
        fields, remaining = self._weight_names(), iter(self.weights)
        sweeps: list[Sweep] = []
        inputs = self._packed(self.x)
        for first in range(0, self.layers * self.directions, self.directions):
            for index in range(first, first + self.directions):
                weights = Weights(**{field: next(remaining) for field in fields})
                states = _row(self.hidden, index), _row(self.cell, index)
                sweeps.append(Sweep(self.mode, weights, inputs, batches, *states, self.reverse or index > first))
            inputs = aten.cat.default([sweep.outputs for sweep in sweeps[first:]], 1)
        return sweeps, inputs

    def _packed(self, tensor: Value) -> Value:
        if self.batches:
            return tensor
        return aten.flatten.using_ints(aten.transpose.int(tensor, 0, 1) if self.batch_first else tensor, 0, 1)

    def _unpacked(self, tensor: Value) -> Value:
        if self.batches:
            return tensor
        by_time = aten.unflatten.int(tensor, 0, [self._length(), size(self.x, int(not self.batch_first))])
        return aten.transpose.int(by_time, 0, 1) if self.batch_first else by_time

    def laid_out(self, sequence: Value) -> LaidOut:
        """Time is outermost in memory, even where the batch comes first."""
        return LaidOut(sequence, (0, 1) if self.batches else (1, 0, 2) if self.batch_first else (0, 1, 2))


def _row(states: State, index: int) -> State:
    return None if states is None else aten.select.int(states, 0, index)


def _stacked(states: Sequence[State]) -> State:
    return None if states[0] is None else aten.stack.default(list(states))


def _cudnn_network(x: Value, weights: Sequence[Value], hidden: Value, cell: State, settings: Sequence[Any]) -> Network:
    mode, _width, projection, layers, batch_first, dropout, training, bidirectional, batches, *_ = settings
    return Network(
        x,
        list(weights),
        hidden,
        cell if mode == LSTM else None,
        mode,
        layers,
        2 if bidirectional else 1,
        projection > 0,
        batch_first,
        list(batches),
        dropout if training and layers > 1 else 0.0,
    )


@RULES.add("cuda", "_cudnn_rnn_flatten_weight")
def _flattened(weights: Sequence[Value], *_: object) -> StandIn:
    """cuDNN's one buffer of all weights. No translation reads it."""
    return StandIn(weights[0])


@RULES.add("cuda", "_cudnn_rnn")
def _cudnn_layers(
    x: Value, weights: Sequence[Value], _: int, buffer: Value | None, hidden: Value, cell: State, *settings: object
) -> Result:
    network = _cudnn_network(x, weights, hidden, cell, settings)
    outputs, last_hidden, last_cell = network.forward()
    return (
        network.laid_out(outputs),
        last_hidden,
        StandIn(x) if last_cell is None else last_cell,
        StandIn(x, dtype=torch.uint8),
        _flattened(weights) if buffer is None else buffer,
    )


def _has_dropout(arguments: Arguments, _: Arguments) -> str | None:
    has_dropout = arguments["dropout"] != 0 and arguments["train"] is not False and arguments["num_layers"] != 1
    return "its dropout mask can be drawn again only by cuDNN" if has_dropout else None


@RULES.add("cuda", "_cudnn_rnn_backward", objection=_has_dropout)
def _cudnn_layers_backward(*args: Any) -> Result:
    x, weights, _stride, _buffer, hidden, cell, _outputs, outputs_grad, hidden_grad, cell_grad, *settings = args
    network = _cudnn_network(x, weights, hidden, cell, settings)
    x_grad, *others = network.backward(outputs_grad, hidden_grad, cell_grad if network.mode == LSTM else None)
    return network.laid_out(x_grad), *others


def _onednn_network(
    x: Value, weights: Sequence[Value], hidden: Value, cell: Value, has_biases: bool, mode: int, reverse: bool
) -> Network:
    if mode != LSTM:
        raise DeviceError("oneDNN layers other than the LSTM have no rule")
    return Network(x, weights[: 4 if has_biases else 2], _one_row(hidden), _one_row(cell), mode, 1, 1, reverse=reverse)


def _one_row(state: State) -> State:
    """oneDNN's states have no dimension for the layer, or have one, depending on who made the call."""
    return None if state is None else aten.reshape.default(state, [1, -1, size(state, -1)])


@RULES.add("cpu", "mkldnn_rnn_layer")
def _onednn_layer(x: Value, *args: Any) -> Result:
    weights, (hidden, cell, *settings) = args[:4], args[4:]
    reverse, _batches, mode, _width, _layers, has_biases, *_ = settings
    outputs, last_hidden, last_cell = _onednn_network(x, weights, hidden, cell, has_biases, mode, reverse).forward()
    states = aten.reshape_as.default(last_hidden, hidden), aten.reshape_as.default(last_cell, cell)
    return LaidOut(outputs, (0, 1, 2)), *states, StandIn(x, dtype=torch.uint8)


@RULES.add("cpu", "mkldnn_rnn_layer_backward")
def _onednn_layer_backward(x: Value, *args: Any) -> Result:
    weights, (hidden, cell, _outputs, _last_hidden, _last_cell, *rest) = args[:4], args[4:]
    outputs_grad, hidden_grad, cell_grad, reverse, mode, _width, _layers, has_biases, *_ = rest
    network = _onednn_network(x, weights, hidden, cell, has_biases, mode, reverse)
    x_grad, hidden_grad, cell_grad, grads = network.backward(outputs_grad, _one_row(hidden_grad), _one_row(cell_grad))
    no_biases = [] if has_biases else [StandIn(x, [size(weights[0], 0)])] * 2
    states = aten.reshape_as.default(hidden_grad, hidden), aten.reshape_as.default(cell_grad, cell)
    return x_grad, *grads, *no_biases, *states
