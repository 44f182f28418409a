"""Recurrent cells, one direction of a layer unrolled over time, and their gradients.

A cell's workspace holds what its backward step needs, laid out as in the fused CUDA cells.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphpickle._devices.rules.building import Size, Value, aten, total

RELU, TANH, LSTM, GRU = range(4)  # as cuDNN numbers them

State = Value | None  # None where a kind of layer has no such thing: only an LSTM has a cell state

_add, _sub, _mul = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor
_sigmoid, _tanh = aten.sigmoid.default, aten.tanh.default
_through_sigmoid, _through_tanh = aten.sigmoid_backward.default, aten.tanh_backward.default


def _parts(tensor: State, count: int) -> list[Value]:
    chunks = aten.chunk.default(tensor, count, 1)
    return [chunks[index] for index in range(count)]


def _joined(*parts: State) -> Value:
    return aten.cat.default(list(parts), 1)


def lstm_step(gates: Value, cell: State) -> tuple[Value, Value, Value]:
    """The hidden state, the cell state and the workspace."""
    admit, forget, candidate, emit = _parts(gates, 4)
    admit, forget, candidate, emit = _sigmoid(admit), _sigmoid(forget), _tanh(candidate), _sigmoid(emit)
    cell = _add(_mul(forget, cell), _mul(admit, candidate))
    return _mul(emit, _tanh(cell)), cell, _joined(admit, forget, candidate, emit)


def lstm_step_backward(
    hidden_grad: Value | None, cell_grad: Value | None, old_cell: State, cell: State, workspace: State
) -> tuple[Value, Value]:
    """The gradients of the gates and of the old cell state."""
    admit, forget, candidate, emit = _parts(workspace, 4)
    squashed = _tanh(cell)
    if hidden_grad is None:
        hidden_grad = aten.zeros_like.default(cell)
    cell_grad = total(cell_grad, _through_tanh(_mul(hidden_grad, emit), squashed))
    gates_grad = _joined(
        _through_sigmoid(_mul(cell_grad, candidate), admit),
        _through_sigmoid(_mul(cell_grad, old_cell), forget),
        _through_tanh(_mul(cell_grad, admit), candidate),
        _through_sigmoid(_mul(hidden_grad, squashed), emit),
    )
    return gates_grad, _mul(cell_grad, forget)


def gru_step(input_gates: Value, hidden_gates: Value, hidden: State) -> tuple[Value, Value]:
    """The hidden state and the workspace."""
    from_input, from_hidden = _parts(input_gates, 3), _parts(hidden_gates, 3)
    reset, keep = (_sigmoid(_add(from_input[index], from_hidden[index])) for index in range(2))
    candidate = _tanh(_add(from_input[2], _mul(reset, from_hidden[2])))
    result = _add(candidate, _mul(keep, _sub(hidden, candidate)))
    return result, _joined(reset, keep, candidate, hidden, from_hidden[2])


def gru_step_backward(grad: Value, workspace: State) -> tuple[Value, Value, Value]:
    """The gradients of the input gates, of the hidden gates, and of the old hidden state where it is passed through."""
    reset, keep, candidate, hidden, from_hidden = _parts(workspace, 5)
    passed = _mul(grad, keep)
    candidate_grad = _through_tanh(_sub(grad, passed), candidate)
    reset_grad = _through_sigmoid(_mul(candidate_grad, from_hidden), reset)
    keep_grad = _through_sigmoid(_mul(grad, _sub(hidden, candidate)), keep)
    return (
        _joined(reset_grad, keep_grad, candidate_grad),
        _joined(reset_grad, keep_grad, _mul(candidate_grad, reset)),
        passed,
    )


class Weights(NamedTuple):
    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


class Gradients(NamedTuple):
    inputs: Value
    hidden: State  # of the first hidden state
    cell: State
    weights: Weights


class _Step(NamedTuple):
    old_hidden: State
    old_cell: State
    unprojected: Value
    cell: State
    workspace: State


class Sweep:
    """`inputs` is packed: the rows of each time step in turn, `batches[t]` of them."""

    def __init__(
        self,
        mode: int,
        weights: Weights,
        inputs: Value,
        batches: Sequence[Size],
        hidden: State,
        cell: State,
        reverse: bool,
    ) -> None:
        self._mode, self._weights, self._inputs, self._batches = mode, weights, inputs, list(batches)
        self._times = sorted(range(len(batches)), reverse=reverse)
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

    def _live(self, state: State, time: int) -> State:
        """The rows of the sequences that reach this time."""
        return aten.slice.Tensor(state, 0, 0, self._batches[time]) if self._is_ragged and state is not None else state

    def _updated(self, state: State, live: State, time: int) -> State:
        if state is None or not self._is_ragged:
            return live
        return aten.cat.default([live, aten.slice.Tensor(state, 0, self._batches[time])])

    def _step(self, input_gates: Value, hidden: State, cell: State) -> _Step:
        hidden_gates = aten.linear.default(hidden, self._weights.hidden, self._weights.hidden_bias)
        if self._mode == GRU:
            result, workspace = gru_step(input_gates, hidden_gates, hidden)
            return _Step(hidden, None, result, None, workspace)
        gates = total(input_gates, hidden_gates)
        if self._mode == LSTM:
            return _Step(hidden, cell, *lstm_step(gates, cell))
        return _Step(hidden, None, (aten.tanh if self._mode == TANH else aten.relu).default(gates), None, None)

    def backward(self, outputs_grad: Value | None, hidden_grad: State, cell_grad: State) -> Gradients:
        weights = self._weights
        given: Sequence[Value | None]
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
        old_hidden = {time: step.old_hidden for time, step in self._steps.items()}
        unprojected = {time: step.unprojected for time, step in self._steps.items()}
        weight_grads = Weights(
            _outer(input_gates, self._inputs),
            _outer(hidden_gates, _packed(old_hidden)),
            aten.sum.dim_IntList(input_gates, [0]),
            aten.sum.dim_IntList(hidden_gates, [0]),
            None if weights.projection is None else _outer(_packed(of_outputs), _packed(unprojected)),
        )
        return Gradients(aten.mm.default(input_gates, weights.input), hidden_grad, cell_grad, weight_grads)

    def _step_backward(self, step: _Step, grad: Value, cell_grad: State) -> tuple[Value, Value, State, State]:
        """The gradients of the input gates, the hidden gates, the hidden state that bypasses them, and the old cell."""
        if self._mode == GRU:
            return *gru_step_backward(grad, step.workspace), None
        if self._mode == LSTM:
            gates, old_cell = lstm_step_backward(grad, cell_grad, step.old_cell, step.cell, step.workspace)
            return gates, gates, None, old_cell
        if self._mode == TANH:
            gates = aten.tanh_backward.default(grad, step.unprojected)
        else:
            gates = aten.threshold_backward.default(grad, step.unprojected, 0)
        return gates, gates, None, None


def _packed(by_time: Mapping[int, State]) -> Value:
    return aten.cat.default([by_time[time] for time in sorted(by_time)])


def _outer(grads: Value, inputs: Value) -> Value:
    return aten.mm.default(aten.t.default(grads), inputs)
