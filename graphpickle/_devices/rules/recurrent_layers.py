"""One direction of a recurrent layer, unrolled over time, and its gradients."""

from collections.abc import Sequence
from typing import NamedTuple

from graphpickle._devices.rules import recurrent_cells as cells
from graphpickle._devices.rules.building import Value, aten, total

RELU, TANH, LSTM, GRU = range(4)  # as cuDNN numbers them


class Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value = None
    hidden_bias: Value = None
    projection: Value = None


class _Step(NamedTuple):
    old_hidden: Value
    old_cell: Value
    unprojected: Value
    cell: Value
    workspace: Value


class Sweep:
    """`inputs` is packed: the rows of each time step in turn, `batches[t]` of them. `cell` is None but for an LSTM."""

    def __init__(
        self,
        mode: int,
        weights: Weights,
        inputs: Value,
        batches: Sequence[Value],
        hidden: Value,
        cell: Value,
        reverse: bool,
    ) -> None:
        self._mode, self._weights, self._inputs, self._batches = mode, weights, inputs, list(batches)
        self._times = range(len(batches))[:: -1 if reverse else 1]
        self._is_ragged = all(type(rows) is int for rows in batches) and len(set(batches)) > 1
        self._steps: dict[int, _Step] = {}
        input_gates = self._by_time(aten.linear.default(inputs, weights.input, weights.input_bias))
        outputs = {}
        for time in self._times:
            step = self._steps[time] = self._step(input_gates[time], self._live(hidden, time), self._live(cell, time))
            outputs[time] = step.unprojected
            if weights.projection is not None:
                outputs[time] = aten.linear.default(step.unprojected, weights.projection)
            hidden, cell = self._updated(hidden, outputs[time], time), self._updated(cell, step.cell, time)
        self.outputs, self.hidden, self.cell = _packed(outputs), hidden, cell

    def _by_time(self, packed: Value) -> list[Value]:
        # This fails on a sequence of another length than the one that was unrolled, which it must.
        pieces = aten.split_with_sizes.default(packed, self._batches)
        return [pieces[time] for time in range(len(self._batches))]

    def _live(self, state: Value, time: int) -> Value:
        """The rows of the sequences that reach this time."""
        return aten.slice.Tensor(state, 0, 0, self._batches[time]) if self._is_ragged and state is not None else state

    def _updated(self, state: Value, live: Value, time: int) -> Value:
        if state is None or not self._is_ragged:
            return live
        return aten.cat.default([live, aten.slice.Tensor(state, 0, self._batches[time])])

    def _step(self, input_gates: Value, hidden: Value, cell: Value) -> _Step:
        hidden_gates = aten.linear.default(hidden, self._weights.hidden, self._weights.hidden_bias)
        if self._mode == GRU:
            result, workspace = cells.gru_step(input_gates, hidden_gates, hidden)
            return _Step(hidden, None, result, None, workspace)
        gates = total(input_gates, hidden_gates)
        if self._mode == LSTM:
            return _Step(hidden, cell, *cells.lstm_step(gates, cell))
        return _Step(hidden, None, (aten.tanh if self._mode == TANH else aten.relu).default(gates), None, None)

    def backward(
        self, outputs_grad: Value, hidden_grad: Value, cell_grad: Value
    ) -> tuple[Value, Value, Value, Weights]:
        """The gradients of the inputs, of the first hidden and cell states, and of the weights."""
        weights = self._weights
        given = self._by_time(outputs_grad) if outputs_grad is not None else [None] * len(self._batches)
        if hidden_grad is None:
            hidden_grad = aten.zeros_like.default(self.hidden)
        if cell_grad is None and self.cell is not None:
            cell_grad = aten.zeros_like.default(self.cell)
        of_outputs, of_input_gates, of_hidden_gates = {}, {}, {}
        for time in reversed(self._times):
            grad = of_outputs[time] = total(self._live(hidden_grad, time), given[time])
            if weights.projection is not None:
                grad = aten.mm.default(grad, weights.projection)
            of_input_gates[time], of_hidden_gates[time], passed, old_cell_grad = self._step_backward(
                self._steps[time], grad, self._live(cell_grad, time)
            )
            old_hidden_grad = total(aten.mm.default(of_hidden_gates[time], weights.hidden), passed)
            hidden_grad = self._updated(hidden_grad, old_hidden_grad, time)
            cell_grad = self._updated(cell_grad, old_cell_grad, time)
        input_gates, hidden_gates = _packed(of_input_gates), _packed(of_hidden_gates)
        history = _Step(*({time: step[field] for time, step in self._steps.items()} for field in range(5)))
        weight_grads = Weights(
            _outer(input_gates, self._inputs),
            _outer(hidden_gates, _packed(history.old_hidden)),
            aten.sum.dim_IntList(input_gates, [0]),
            aten.sum.dim_IntList(hidden_gates, [0]),
            None if weights.projection is None else _outer(_packed(of_outputs), _packed(history.unprojected)),
        )
        return aten.mm.default(input_gates, weights.input), hidden_grad, cell_grad, weight_grads

    def _step_backward(self, step: _Step, grad: Value, cell_grad: Value) -> tuple[Value, Value, Value, Value]:
        """The gradients of the input gates, the hidden gates, the hidden state that bypasses them, and the old cell."""
        if self._mode == GRU:
            return *cells.gru_step_backward(grad, step.workspace), None
        if self._mode == LSTM:
            gates, old_cell = cells.lstm_step_backward(grad, cell_grad, step.old_cell, step.cell, step.workspace)
            return gates, gates, None, old_cell
        if self._mode == TANH:
            gates = aten.tanh_backward.default(grad, step.unprojected)
        else:
            gates = aten.threshold_backward.default(grad, step.unprojected, 0)
        return gates, gates, None, None


def _packed(by_time: dict[int, Value]) -> Value:
    return aten.cat.default([by_time[time] for time in sorted(by_time)])


def _outer(grads: Value, inputs: Value) -> Value:
    return aten.mm.default(aten.t.default(grads), inputs)
