"""One step of each recurrent layer, and its gradients. Workspaces are laid out as in the fused CUDA cells."""

from typing import Any

from graphpickle._devices.rules.building import Value, aten, total

_add, _sub, _mul = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor
_sigmoid, _tanh = aten.sigmoid.default, aten.tanh.default
_through_sigmoid, _through_tanh = aten.sigmoid_backward.default, aten.tanh_backward.default


def _parts(tensor: Value, count: int) -> list[Value]:
    chunks = aten.chunk.default(tensor, count, 1)
    return [chunks[index] for index in range(count)]


def _joined(*parts: Value) -> Value:
    return aten.cat.default(list(parts), 1)


def lstm_step(gates: Value, cell: Value) -> tuple[Value, Value, Value]:
    """The hidden state, the cell state and the workspace."""
    admit, forget, candidate, emit = _parts(gates, 4)
    admit, forget, candidate, emit = _sigmoid(admit), _sigmoid(forget), _tanh(candidate), _sigmoid(emit)
    cell = _add(_mul(forget, cell), _mul(admit, candidate))
    return _mul(emit, _tanh(cell)), cell, _joined(admit, forget, candidate, emit)


def lstm_step_backward(hidden_grad: Value, cell_grad: Value, old_cell: Value, cell: Value, workspace: Value) -> Any:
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


def gru_step(input_gates: Value, hidden_gates: Value, hidden: Value) -> tuple[Value, Value]:
    """The hidden state and the workspace."""
    from_input, from_hidden = _parts(input_gates, 3), _parts(hidden_gates, 3)
    reset, keep = (_sigmoid(_add(from_input[index], from_hidden[index])) for index in range(2))
    candidate = _tanh(_add(from_input[2], _mul(reset, from_hidden[2])))
    result = _add(candidate, _mul(keep, _sub(hidden, candidate)))
    return result, _joined(reset, keep, candidate, hidden, from_hidden[2])


def gru_step_backward(grad: Value, workspace: Value) -> tuple[Value, Value, Value]:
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
