"""The fused recurrent cells of CUDA, and the whole layers of cuDNN and oneDNN."""

from typing import Any, NamedTuple

import torch

from graphpickle._devices.rules import recurrent_cells as cells
from graphpickle._devices.rules.building import LaidOut, StandIn, Value, aten, cast_like, saved, size, total, widened
from graphpickle._devices.rules.recurrent_layers import GRU, LSTM, RELU, TANH, Sweep, Weights
from graphpickle._devices.rules.table import built_in
from graphpickle.errors import DeviceError

_LAYERS = {RELU: aten.rnn_relu, TANH: aten.rnn_tanh, LSTM: aten.lstm, GRU: aten.gru}
_MAX_UNROLLED_STEPS = 4096  # over all layers; each takes some fifty nodes, and a payload can claim any length


def _column_sums(tensor: Value, wanted: bool) -> Value:
    return aten.sum.dim_IntList(tensor, [0]) if wanted else None


@built_in("cuda", "_thnn_fused_lstm_cell")
def _lstm_cell(input_gates: Value, hidden_gates: Value, cell: Value, *biases: Value) -> Any:
    results = cells.lstm_step(total(widened(input_gates), hidden_gates, *biases), cell)
    return [cast_like(result, cell) for result in results]


@built_in("cuda", "_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(*args: Value) -> Any:
    gates, cell = cells.lstm_step_backward(*args[:5])
    return gates, cell, _column_sums(gates, args[5])


@built_in("cuda", "_thnn_fused_lstm_cell_backward")
def _lstm_cell_backward_by_input(*args: Value) -> Any:
    gates, cell, bias = _lstm_cell_backward(*args)
    return gates, gates, cell, bias, bias


@built_in("cuda", "_thnn_fused_gru_cell")
def _gru_cell(input_gates: Value, hidden_gates: Value, hidden: Value, input_bias: Value, hidden_bias: Value) -> Any:
    results = cells.gru_step(total(widened(input_gates), input_bias), total(widened(hidden_gates), hidden_bias), hidden)
    return [cast_like(result, hidden) for result in results]


@built_in("cuda", "_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Value, workspace: Value, has_bias: bool) -> Any:
    input_gates, hidden_gates, hidden = cells.gru_step_backward(grad, workspace)
    return input_gates, hidden_gates, hidden, _column_sums(input_gates, has_bias), _column_sums(hidden_gates, has_bias)


class Network(NamedTuple):
    """A stack of recurrent layers, as cuDNN takes it. The states have a row for each layer and direction."""

    x: Value
    weights: list[Value]
    hidden: Value
    cell: Value
    mode: int
    layers: int
    directions: int
    has_projection: bool = False
    batch_first: bool = False
    batches: Any = ()  # given if `x` is packed
    dropout: float = 0.0
    reverse: bool = False  # of a single direction

    def forward(self) -> tuple[Value, Value, Value]:
        """Only the CPU and CUDA are sure to have torch's whole layers."""
        can_unroll = not self.dropout and 0 < self._length() * self.layers <= _MAX_UNROLLED_STEPS
        if self.batches or (can_unroll and self.x.tracer.destination not in ("cpu", "cuda")):
            sweeps, outputs = self._unroll()
            cell = _stacked([sweep.cell for sweep in sweeps])
            return self._unpacked(outputs), _stacked([sweep.hidden for sweep in sweeps]), cell
        results = _LAYERS[self.mode].input(
            self._in_time_order(self.x),
            [self.hidden, self.cell] if self.mode == LSTM else self.hidden,
            self.weights,
            self._has_biases(),
            self.layers,
            self.dropout,
            True,  # cuDNN keeps what a backward pass needs only in training; there is no dropout otherwise
            self.directions == 2,
            self.batch_first,
        )
        return self._in_time_order(results[0]), results[1], results[2] if self.mode == LSTM else None

    def backward(self, outputs_grad: Value, hidden_grad: Value, cell_grad: Value) -> tuple[Value, Value, Value, Any]:
        """The forward pass is run again, since what the backend kept of it is in a layout of its own."""
        sweeps, _ = self._unroll()
        grad = None if outputs_grad is None else self._packed(outputs_grad)
        results: list[Any] = [None] * len(sweeps)
        for first in reversed(range(0, len(sweeps), self.directions)):
            halves = None if grad is None else aten.chunk.default(grad, self.directions, 1)
            for index in range(first, first + self.directions):
                own = None if halves is None else halves[index - first]
                results[index] = sweeps[index].backward(own, _row(hidden_grad, index), _row(cell_grad, index))
            grad = total(*(result[0] for result in results[first : first + self.directions]))
        _, hidden_grads, cell_grads, weight_grads = zip(*results, strict=True)
        flat = [getattr(grads, field) for grads in weight_grads for field in self._weight_names()]
        return self._unpacked(grad), _stacked(hidden_grads), _stacked(cell_grads), flat

    def _has_biases(self) -> bool:
        return len(self.weights) >= 4 * self.layers * self.directions

    def _weight_names(self) -> list[str]:
        """Which weights each direction of a layer has."""
        return [*Weights._fields[: 4 if self._has_biases() else 2], *["projection"] * self.has_projection]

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


def _row(states: Value, index: int) -> Value:
    return None if states is None else aten.select.int(states, 0, index)


def _stacked(states: Any) -> Value:
    return None if states[0] is None else aten.stack.default(list(states))


def _cudnn_network(x: Value, weights: Any, hidden: Value, cell: Value, settings: Any) -> Network:
    mode, _, projection, layers, batch_first, dropout, training, bidirectional, batches = settings[:9]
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


def _flattened(weights: Any, *_: Any) -> Value:
    """cuDNN's one buffer of all weights. No translation reads it."""
    return StandIn(weights[0])


built_in("cuda", "_cudnn_rnn_flatten_weight")(_flattened)


@built_in("cuda", "_cudnn_rnn")
def _cudnn_layers(x: Value, weights: Any, _: int, buffer: Value, hidden: Value, cell: Value, *settings: Any) -> Any:
    network = _cudnn_network(x, weights, hidden, cell, settings)
    outputs, hidden, cell = network.forward()
    cell = StandIn(x) if cell is None else cell
    buffer = _flattened(weights) if buffer is None else buffer
    return network.laid_out(outputs), hidden, cell, StandIn(x, dtype=torch.uint8), buffer


def _has_dropout(*args: Any) -> str | None:
    layers, _, dropout, training = args[13:17]
    has_dropout = dropout != 0 and training is not False and layers != 1
    return "its dropout mask can be drawn again only by cuDNN" if has_dropout else None


@built_in("cuda", "_cudnn_rnn_backward", objection=_has_dropout)
def _cudnn_layers_backward(
    x: Value, weights: Any, _: int, buffer: Value, hidden: Value, cell: Value, *rest: Any
) -> Any:
    network = _cudnn_network(x, weights, hidden, cell, rest[4:])
    x_grad, *others = network.backward(rest[1], rest[2], rest[3] if network.mode == LSTM else None)
    return network.laid_out(x_grad), *others


def _onednn_network(x: Value, tensors: Any, has_biases: bool, mode: int, reverse: bool) -> Network:
    *weights, hidden, cell = tensors
    if mode != LSTM:
        raise DeviceError("oneDNN layers other than the LSTM have no rule")
    return Network(x, weights[: 4 if has_biases else 2], _one_row(hidden), _one_row(cell), mode, 1, 1, reverse=reverse)


def _one_row(state: Value) -> Value:
    """oneDNN's states have no dimension for the layer, or have one, depending on who made the call."""
    if state is None:
        return None
    return aten.reshape.default(state, [1, -1, size(state, -1)])


@built_in("cpu", "mkldnn_rnn_layer")
def _onednn_layer(x: Value, *args: Any) -> Any:
    reverse, _, mode, _, _, has_biases = args[6:12]
    outputs, hidden, cell = _onednn_network(x, args[:6], has_biases, mode, reverse).forward()
    states = map(aten.reshape_as.default, (hidden, cell), args[4:6])
    return LaidOut(outputs, (0, 1, 2)), *states, StandIn(x, dtype=torch.uint8)


@built_in("cpu", "mkldnn_rnn_layer_backward")
def _onednn_layer_backward(x: Value, *args: Any) -> Any:
    outputs_grad, hidden_grad, cell_grad, reverse, mode, _, _, has_biases = args[9:17]
    network = _onednn_network(x, args[:6], has_biases, mode, reverse)
    x_grad, hidden, cell, weights = network.backward(outputs_grad, _one_row(hidden_grad), _one_row(cell_grad))
    biases = weights[2:] or [StandIn(x, [size(args[0], 0)]) for _ in range(2)]
    return x_grad, *weights[:2], *biases, *map(aten.reshape_as.default, (hidden, cell), args[4:6])
