"""Rules for operations that rearrange elements: reshaping, transposing, joining, splitting and slicing."""

import operator
import sys
from collections import Counter
from collections.abc import Sequence

import torch

from graphpickle.tools.flexflow.lines import NEEDS_SHAPES, ByAxis, Line, NoLine, TensorOperand, integer, operand, spread
from graphpickle.tools.flexflow.rules import LineRules
from graphpickle.tools.flexflow.shapes import Measured, Shape, Size, Unknown, differ, divided_up, product, ranked

RULES = LineRules()

_FROM_THE_FRONT = f"FlexFlow counts this axis from the front, and {NEEDS_SHAPES}"
_EMPTY = "FlexFlow has no tensors without elements"
_UNEQUAL = "FlexFlow splits only into equal parts"
_WHOLE = slice(None)

Sizes = Size | Sequence[Size]


def _view(op: str, input: TensorOperand, fields: Sequence[object] = (), shape: Shape | None = None) -> Line:
    return Line(op, [operand(input)], fields, shape, is_view=True)


def _sizes(input: TensorOperand) -> tuple[Size, ...]:
    if not operand(input).shape.ranked:
        raise NoLine(f"its line depends on the rank of a tensor, and {NEEDS_SHAPES}")
    return input.shape.sizes


def identity(input: TensorOperand) -> Line:
    return _view("IDENTITY", input)


@RULES.add("clone")
def _clone(input: TensorOperand, memory_format: object = None) -> Line:
    return Line("IDENTITY", [operand(input)])


@RULES.add("contiguous")
def _contiguous(input: TensorOperand, memory_format: object = None) -> Line:
    return _view("CONTIGUOUS", input)


# ---- reshaping ----


def _reshaped(op: str, input: TensorOperand, wanted: Sequence[Size]) -> Line:
    """Fields are literal, but VIEW may leave one size to the reader, and FLAT needs none."""
    shape = operand(input).shape
    sizes = [size if isinstance(size, Unknown) else integer(size) for size in wanted]
    result = [_remainder(shape, sizes) if size == -1 else size for size in sizes]
    if not sizes or 0 in result:
        raise NoLine("FlexFlow has no tensors without axes or without elements")
    follows_batch = isinstance(wanted[0], (Measured, Unknown)) and sizes[0] == shape.size(0)
    if follows_batch and sizes[1:] == [-1] and not differ(shape.rank, 4):
        return _view("FLAT", input, shape=ranked(*result))
    for candidate in ([-1, *result[1:]] if follows_batch else sizes, sizes, result):
        fields = [-1 if isinstance(size, Unknown) else size for size in candidate]
        if fields.count(-1) <= 1:
            return _view("VIEW" if -1 in fields else op, input, fields, ranked(*result))
    if follows_batch and len(sizes) == 2 and not differ(shape.rank, 4):
        return _view("FLAT", input, shape=ranked(*result))
    raise NoLine(f"FlexFlow works out only one size by itself, and {NEEDS_SHAPES}")


def _remainder(shape: Shape, sizes: Sequence[Size]) -> Size:
    """What -1 stands for."""
    given = Counter(size for size in sizes if size != -1)
    present = Counter(shape.sizes)
    rest, divisor = product((present - given).elements()), product((given - present).elements())
    if shape.ranked and isinstance(rest, int) and isinstance(divisor, int):
        return rest // divisor if divisor else 0
    return rest if shape.ranked and divisor == 1 else Unknown()


@RULES.add("view")
def _view_sizes(input: TensorOperand, *sizes: Sizes, size: Sizes | None = None) -> Line:
    return _reshaped("VIEW", input, spread(sizes, size))


@RULES.add("reshape")
def _reshape(input: TensorOperand, *sizes: Sizes, shape: Sizes | None = None) -> Line:
    return _reshaped("RESHAPE", input, spread(sizes, shape))


@RULES.add("view_as", "reshape_as")
def _reshape_as(input: TensorOperand, other: TensorOperand) -> Line:
    return _reshaped("RESHAPE", input, _sizes(other))


@RULES.add("flatten")
def flatten(input: TensorOperand, start_dim: int = 0, end_dim: int = -1) -> Line:
    shape = operand(input).shape
    start, end = shape.position(integer(start_dim)), shape.position(integer(end_dim))
    if (start, end) == (0, -1):
        return _reshaped("RESHAPE", input, [-1])
    # FlexFlow itself rejects any rank but 4, so an unknown one cannot give a wrong result.
    if (start, end, shape.rank) in ((1, -1, None), (1, 3, 4)):
        return _view("FLAT", input, shape=ranked(shape.size(0), product(map(shape.size, (1, 2, 3)))))
    if start == end:
        return identity(input)
    sizes = _sizes(input)
    return _reshaped("RESHAPE", input, [*sizes[:start], product(sizes[start : end + 1]), *sizes[end + 1 :]])


@RULES.add("unflatten")
def unflatten(input: TensorOperand, dim: int, sizes: Sequence[Size]) -> Line:
    before, axis = _sizes(input), input.shape.position(integer(dim))
    parts = [_remainder(ranked(before[axis]), sizes) if size == -1 else size for size in sizes]
    return _reshaped("RESHAPE", input, [*before[:axis], *parts, *before[axis + 1 :]])


@RULES.add("squeeze")
def _squeeze(input: TensorOperand, *dims: ByAxis, dim: ByAxis | None = None) -> Line:
    sizes = _sizes(input)
    axes = [input.shape.position(integer(axis)) for axis in spread(dims, dim)] or range(len(sizes))
    dropped = {axis for axis in axes if integer(input.shape.size(axis)) == 1}
    return _reshaped("RESHAPE", input, [size for axis, size in enumerate(sizes) if axis not in dropped])


@RULES.add("unsqueeze")
def _unsqueeze(input: TensorOperand, dim: int) -> Line:
    shape, axis = operand(input).shape, integer(dim)
    if not shape.ranked:
        return _view("UNSQUEEZE", input, [axis], Shape()).unless(axis < 0, _FROM_THE_FRONT)
    axis %= len(shape.sizes) + 1
    return _view("UNSQUEEZE", input, [axis], ranked(*shape.sizes[:axis], 1, *shape.sizes[axis:]))


@RULES.add("expand", "broadcast_to")
def _expand(input: TensorOperand, *sizes: Sizes, size: Sizes | None = None, implicit: bool = False) -> Line:
    shape, wanted = operand(input).shape, spread(sizes, size)
    fields = [-1 if isinstance(length, Unknown) else integer(length) for length in wanted]
    result = [shape.size(axis) if length == -1 else length for axis, length in enumerate(wanted, -len(wanted))]
    unchanged = shape.ranked and tuple(result) == shape.sizes
    return _view("EXPAND", input, fields, ranked(*result)).unless(not unchanged, "FlexFlow's reader ignores an expand")


@RULES.add("expand_as")
def _expand_as(input: TensorOperand, other: TensorOperand) -> Line:
    if not operand(other).shape.ranked:
        return _view("EXPAND", input, shape=other.shape).unless(True, "FlexFlow's reader ignores an expand")
    return _expand(input, other.shape.sizes)


# ---- moving axes ----


@RULES.add("transpose", "swapdims")
def _transpose(input: TensorOperand, dim0: int, dim1: int) -> Line:
    shape, axes = operand(input).shape, (integer(dim0), integer(dim1))
    swapped = shape.resized(dim0, shape.size(dim1)).resized(dim1, shape.size(dim0)) if shape.ranked else Shape()
    return _view("TRANSPOSE", input, axes, swapped)


@RULES.add("swapaxes")
def _swap_axes(input: TensorOperand, axis0: int, axis1: int) -> Line:
    return _transpose(input, axis0, axis1)


@RULES.add("t")
def _transpose_matrix(input: TensorOperand) -> Line:
    return _transpose(input, 0, operand(input).shape.position(-1))


@RULES.add("permute")
def _permute(input: TensorOperand, *order: ByAxis, dims: ByAxis | None = None) -> Line:
    given = spread(order, dims)
    axes = [integer(axis) % len(given) for axis in given]
    shape = operand(input).shape
    return _view("PERMUTE", input, axes, ranked(*(shape.size(axis - len(axes)) for axis in axes)))


@RULES.add(getattr)
def _attribute(input: TensorOperand, name: str) -> Line:
    if name == "mT":
        return _transpose(input, -2, -1)
    if name == "T":
        return _permute(input, list(reversed(range(len(_sizes(input))))))
    raise NoLine(f"FlexFlow has no attribute {name!r}")


# ---- joining and splitting ----


@RULES.add("cat", "concat", "concatenate")
def _concatenate(tensors: Sequence[TensorOperand], dim: int = 0) -> Line:
    inputs = [operand(tensor) for tensor in spread([tensors])]
    axis = integer(dim)
    known = [length for tensor in inputs if isinstance(length := tensor.shape.size(axis), int)]
    total = sum(known) if len(known) == len(inputs) else Unknown()
    shape = next((tensor.shape for tensor in inputs if tensor.shape.ranked), inputs[0].shape)
    return Line("CONCAT", inputs, [axis], shape.resized(axis, total))


def _split_in(count: int, input: TensorOperand, dim: int) -> Line:
    shape = operand(input).shape
    axis, size = shape.position(integer(dim)), shape.size(dim)
    line = _view("SPLIT", input, [axis], shape.resized(axis, size // count if isinstance(size, int) else Unknown()))
    line.parts = count
    uneven = isinstance(size, int) and size % count
    return line.unless(uneven, _UNEQUAL).unless(axis < 0, _FROM_THE_FRONT)


@RULES.add("split", "split_with_sizes")
def _split(input: TensorOperand, split_size: ByAxis | None = None, dim: int = 0, **named: ByAxis) -> Line:
    lengths = named.get("split_size_or_sections", named.get("split_sizes", split_size))
    if isinstance(lengths, (list, tuple)):
        line = _split_in(len(lengths), input, dim)
        return line.unless(len(set(lengths)) > 1, _UNEQUAL)
    size = operand(input).shape.size(integer(dim))
    if isinstance(size, Unknown):
        raise NoLine(f"the number of parts depends on the size of the input, and {NEEDS_SHAPES}")
    length = integer(lengths)
    line = _split_in(max(divided_up(size, length), 1), input, dim)
    uneven = size > length and size % length
    return line.unless(uneven, _UNEQUAL)


@RULES.add("chunk")
def _chunk(input: TensorOperand, chunks: int, dim: int = 0) -> Line:
    size = operand(input).shape.size(integer(dim))
    if isinstance(size, Unknown):
        return _split_in(integer(chunks), input, dim)
    return _split(input, divided_up(size, integer(chunks)), dim)


@RULES.add("tensor_split")
def _tensor_split(input: TensorOperand, sections: int, dim: int = 0) -> Line:
    return _split_in(integer(sections), input, dim)


# ---- indexing ----


@RULES.add(operator.getitem)
def _index(input: TensorOperand, index: object) -> Line:
    if isinstance(input, TensorOperand) and input.parts:
        return Line("GETITEM", [input], [integer(index) % input.parts], is_view=True)
    shape = operand(input).shape
    entries = list(index) if isinstance(index, tuple) else [index]
    if not all(entry is None or entry is ... or isinstance(entry, slice) for entry in entries):
        raise NoLine("FlexFlow indexes only with slices and None; take a slice of length 1 and reshape it")
    line = _view("GETITEM", input)
    line.unless(not shape.ranked, f"FlexFlow needs a slice for every axis, and {NEEDS_SHAPES}")
    missing = len(shape.sizes) - sum(isinstance(entry, slice) for entry in entries) if shape.ranked else 0
    gap = entries.index(...) if ... in entries else len(entries)
    entries[gap : gap + 1] = [_WHOLE] * missing
    sizes = iter(shape.sizes if shape.ranked else ())
    cuts = [_cut(line, entry, next(sizes, Unknown())) if isinstance(entry, slice) else (None, 1) for entry in entries]
    line.fields = [field for field, _ in cuts]
    line.shape = ranked(*(size for _, size in cuts)) if shape.ranked else Shape()
    return line


def _cut(line: Line, entry: slice, size: Size) -> tuple[slice, Size]:
    """The slice as the reader needs it, and the size that it leaves."""
    stop = None if entry.stop == size else entry.stop
    start, stop, step = (None if bound is None else integer(bound) for bound in (entry.start, stop, entry.step))
    line.unless(step not in (None, 1), "FlexFlow's reader ignores the step of a slice")
    if isinstance(size, Unknown):
        line.unless(stop is not None and 0 <= stop <= (start or 0), _EMPTY)
        line.unless(min(start or 0, stop or 0) < 0, f"FlexFlow counts bounds from the front, and {NEEDS_SHAPES}")
        return (slice(start, stop), Unknown()) if start or stop is not None else (_WHOLE, size)
    kept = range(size)[start:stop]
    line.unless(not kept, _EMPTY)
    cut = slice(None if start is None else kept.start, None if stop is None else kept.stop)
    return _WHOLE if len(kept) == size else cut, len(kept)


@RULES.add(torch.ops.aten.slice)
def _slice_axis(
    input: TensorOperand, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Line:
    entry = slice(start, None if end == sys.maxsize else end, step)
    before = [_WHOLE] * dim if integer(dim) >= 0 else [...]
    return _index(input, (*before, entry, *[_WHOLE] * (-dim - 1)))


@RULES.add("narrow")
def _narrow(input: TensorOperand, dim: int, start: int, length: int) -> Line:
    end = integer(start) + integer(length)
    return _slice_axis(input, dim, start, None if start < 0 and end == 0 else end)
