"""Recurrent cells and layers, against torch's own layers on the CPU."""

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import PackedSequence

from graphpickle import DeviceError
from tests.devices.graphs import NO_METADATA, assert_matches, by_hand, moved, targets, with_gradients

aten = torch.ops.aten


@pytest.mark.parametrize("device", ["cuda:0", None], ids=["examples", "no_examples"])
def test_fused_lstm_cell(device):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in ((3, 8), (3, 8), (3, 2), (8,), (8,), (3, 2), (3, 2))]

    def fused(input_gates, hidden_gates, cell, input_bias, hidden_bias, hidden_grad, cell_grad):
        out = aten._thnn_fused_lstm_cell.default(input_gates, hidden_gates, cell, input_bias, hidden_bias)
        grads = aten._thnn_fused_lstm_cell_backward_impl.default(hidden_grad, cell_grad, cell, out[1], out[2], True)
        return out[0], out[1], grads[0], grads[1], grads[2]

    gates, other, cell, bias, other_bias = (tensor.clone().requires_grad_() for tensor in inputs[:5])
    outputs = torch.lstm_cell(gates + other, (cell * 0, cell), torch.eye(8), torch.zeros(8, 2), bias, other_bias)
    expected = *outputs, *torch.autograd.grad(outputs, (gates, cell, bias), inputs[5:])
    assert_matches(moved(by_hand(fused, *inputs, device=device), "cpu")(*inputs), expected)


def test_fused_gru_cell():
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in ((3, 6), (6, 2), (3, 2), (6,), (6,), (3, 2))]

    def fused(gates, weight, hidden, input_bias, hidden_bias, grad):
        out = aten._thnn_fused_gru_cell.default(gates, hidden @ weight.t(), hidden, input_bias, hidden_bias)
        grads = aten._thnn_fused_gru_cell_backward.default(grad, out[1], True)
        return out[0], grads[0], grads[1].t() @ hidden, grads[2] + grads[1] @ weight, grads[3], grads[4]

    leaves = gates, weight, hidden, *biases = [tensor.clone().requires_grad_() for tensor in inputs[:5]]
    result = torch.gru_cell(gates, hidden, torch.eye(6), weight, *biases)
    expected = result, *torch.autograd.grad(result, leaves, inputs[5])
    assert_matches(moved(by_hand(fused, *inputs), "cpu")(*inputs), expected)


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, 2, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "tanh": lambda: nn.RNN(3, 4, 2, bias=False),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
}


def cudnn_case(layer, batches=(), dropout=0.0):
    """The graph of cuDNN's forward and backward calls, its inputs, and what the layer itself computes."""
    is_lstm, rows = layer.mode == "LSTM", layer.num_layers * (1 + layer.bidirectional)
    mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(layer.mode)
    x = torch.randn((sum(batches), 3) if batches else (3, 4, 3) if layer.batch_first else (4, 3, 3))
    states = [torch.randn(rows, 3, layer.proj_size or 4), torch.randn(rows, 3, 4)][: 1 + is_lstm]
    leaves = [x.requires_grad_(), *(state.requires_grad_() for state in states), *layer.parameters()]
    sequence, final = layer(
        PackedSequence(x, torch.tensor(batches)) if batches else x, states if is_lstm else states[0]
    )
    outputs = [sequence.data if batches else sequence, *(final if is_lstm else [final])]
    grads = [torch.randn_like(output) for output in outputs]
    settings = mode, 4, layer.proj_size, layer.num_layers, layer.batch_first, dropout, True, layer.bidirectional

    def cudnn(*args):
        given, (x, hidden, *weights) = [*args[: len(grads)], None][:3], args[len(grads) :]
        cell = weights.pop(0) if is_lstm else None
        head = x, weights, len(weights) // rows
        out = aten._cudnn_rnn.default(*head, None, hidden, cell, *settings, list(batches), None)
        back = aten._cudnn_rnn_backward.default(
            *head, out[4], hidden, cell, out[0], *given, *settings, list(batches), None, out[3], [True] * 4
        )
        firsts = [results[index] for results in (out, back) for index in range(len(grads))]
        return *firsts, *(back[3][index] for index in range(len(weights)))

    inputs = [tensor.detach() for tensor in (*grads, *leaves)]
    return by_hand(cudnn, *inputs), inputs, [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("batches", [(), (3, 3, 2, 1)], ids=["padded", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_cudnn_layers_and_their_backward(name, batches):
    torch.manual_seed(0)
    gm, inputs, expected = cudnn_case(LAYERS[name](), batches)
    assert_matches(moved(gm, "cpu", meta=False)(*inputs), expected)


def test_a_backward_layer_is_refused_with_dropout_or_an_unknown_length():
    with pytest.raises(DeviceError, match="dropout mask"):
        moved(cudnn_case(LAYERS["tanh"](), dropout=0.5)[0], "cpu")
    with pytest.raises(DeviceError, match=r"_cudnn_rnn_backward.*sequence length"):
        moved(cudnn_case(LAYERS["tanh"]())[0], "cpu", NO_METADATA)


def test_an_unrolled_layer_fails_on_another_length_rather_than_cutting_it_short():
    gm, inputs, _ = cudnn_case(LAYERS["tanh"]())
    inputs[0], inputs[2] = torch.randn(5, 3, 4), torch.randn(5, 3, 3)
    with pytest.raises(RuntimeError, match="split_with_sizes"):
        moved(gm, "cpu", meta=False)(*inputs)


@pytest.mark.parametrize("bias", [True, False])
def test_onednn_layers_and_their_backward(bias):
    torch.manual_seed(0)
    layer = nn.LSTM(3, 4, bidirectional=True, batch_first=True, bias=bias)
    inputs = [
        torch.randn(2, 3, 3),
        torch.randn(2, 2, 4),
        torch.randn(2, 2, 4),
        *(p.detach() for p in layer.parameters()),
    ]
    joint = with_gradients(lambda x, h, c, *weights: torch.lstm(x, (h, c), weights, bias, 1, 0.0, True, True, True))
    gm = make_fx(joint)(*inputs)
    assert sum("mkldnn_rnn_layer" in target for target in targets(gm)) == 4
    for device in ("cuda", "meta"):  # whole layers for the one, unrolled for the other
        there = moved(gm, device)
        assert not any("mkldnn" in target for target in targets(there))
        assert_matches(moved(there, "cpu")(*inputs), joint(*inputs))
