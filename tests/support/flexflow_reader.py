"""Evaluates `.ff` text with torch the way FlexFlow's reader and layers do, quirks and limits included."""

import math

import torch
import torch.nn.functional as F

UNARY = {
    "RELU": F.relu,
    "SIGMOID": torch.sigmoid,
    "TANH": torch.tanh,
    "ELU": F.elu,
    "GELU": F.gelu,
    "RSQRT": torch.rsqrt,
    "SOFTMAX": lambda x: x.softmax(-1),
}
SCALAR = {
    "SCALAR_ADD": torch.add,
    "SCALAR_SUB": torch.sub,
    "SCALAR_MULTIPLY": torch.mul,
    "SCALAR_TRUEDIV": torch.div,
    "POW": torch.pow,
}
PASSED_THROUGH = ("IDENTITY", "CONTIGUOUS", "FLOAT", "TO", "TYPE_AS", "LAYER_NORM", "EXPAND", "DROPOUT")


def evaluate(text, inputs, layers=()):
    """The outputs, in evaluation mode. `layers` holds the weights, one module for each line that has any."""
    assert text.endswith("\n")
    inputs, layers, values, outputs = iter(inputs), iter(layers), {}, []
    for line in text.splitlines():
        name, sources, users, op, *fields = (field.strip() for field in line.split(";"))
        assert name not in values and all(fields)
        operands = [values[source] for source in names(sources)]
        if op == "INPUT":
            values[name] = next(inputs)
        elif op == "OUTPUT":
            outputs += operands
        elif op in ("LINEAR", "CONV2D", "BATCH_NORM", "EMBEDDING"):
            values[name] = run_layer(op, *operands, list(map(int, fields)), next(layers))
        else:
            values[name] = run(op, operands, fields, len(names(users)))
    assert next(inputs, None) is None
    return outputs


def names(field):
    return [name for name in field.split(",") if name]


def run_layer(op, x, fields, layer):
    if op == "BATCH_NORM":
        return F.batch_norm(x, layer.running_mean, layer.running_var, layer.weight, layer.bias).relu()
    if op == "EMBEDDING":
        assert fields == list(layer.weight.shape)
        return layer.weight[x]
    bias = layer.bias if fields[-1] else None
    if op == "LINEAR":
        assert fields[:2] == [len(layer.weight), 10]
        return F.linear(x, layer.weight, bias)
    assert x.dim() == 4 and fields[7] == 10
    assert list(layer.weight.shape) == [fields[0], x.shape[1] // fields[8], *fields[1:3]]
    return F.conv2d(x, layer.weight, bias, fields[3:5], fields[5:7], 1, fields[8])


def run(op, operands, fields, user_count):
    x = operands[0]
    if op in PASSED_THROUGH:
        return x
    if op in UNARY:
        return UNARY[op](*operands)
    if op in SCALAR:
        return SCALAR[op](*operands, float(fields[0]))
    if op in ("ADD", "MULTIPLY"):
        return (torch.add if op == "ADD" else torch.mul)(*operands)
    if op == "BATCH_MATMUL":
        assert x.dim() == operands[1].dim() and x.shape[:-2] == operands[1].shape[:-2]
        return torch.matmul(*operands)
    if op == "SCALAR_FLOORDIV":
        assert not isinstance(x, torch.Tensor)
        return int(x // float(fields[0]))
    if op == "GETATTR":
        return tuple(getattr(x, fields[0]))
    if op == "GETITEM":
        return sliced(x, fields) if isinstance(x, torch.Tensor) else x[int(fields[0])]
    if op == "MEAN":
        assert int(fields[0]) >= -1
        return x.mean(int(fields[0]), keepdim=len(fields) > 1)
    return rearranged(op, operands, list(map(int, fields)), user_count)


def rearranged(op, operands, numbers, user_count):
    x = operands[0]
    if op == "POOL2D":
        kernel, stride, pad, kind, activation = numbers
        assert x.dim() == 4 and activation == 10 and kind in (30, 31)
        if kind == 30:
            return F.max_pool2d(x, kernel, stride, pad)
        return F.avg_pool2d(x, kernel, stride, pad, count_include_pad=False)
    if op == "FLAT":
        assert x.dim() == 4
        return x.flatten(1)
    if op == "CONCAT":
        return torch.cat(operands, *numbers)
    if op == "TRANSPOSE":
        return x.transpose(*numbers)
    if op == "VIEW":
        return x.reshape(numbers)
    assert min(numbers) >= 0
    if op == "SPLIT":
        assert x.shape[numbers[0]] % user_count == 0
        return x.tensor_split(user_count, *numbers)
    if op == "RESHAPE":
        assert math.prod(numbers) > 0
        return x.reshape(numbers)
    return {"PERMUTE": x.permute, "UNSQUEEZE": x.unsqueeze}[op](*numbers)


def sliced(x, fields):
    sizes, index = iter(x.shape), []
    for field in fields:
        if field == "None":
            index.append(None)
            continue
        assert field.startswith("slice(")
        start, stop, _ = (None if part == "None" else int(part) for part in field[6:-1].split(", "))
        size = next(sizes)
        assert 0 <= (start or 0) < (size if stop is None else stop) <= size
        assert (start, stop) == (None, None) or len(range(size)[start:stop]) < size
        index.append(slice(start, stop))
    assert next(sizes, None) is None
    return x[tuple(index)]
