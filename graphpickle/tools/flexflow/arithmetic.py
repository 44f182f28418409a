"""Rules for activations, arithmetic and casts."""

import operator
from typing import TypeGuard

import torch
import torch.nn.functional as F

from graphpickle.tools.flexflow.lines import (
    NEEDS_SHAPES,
    ByAxis,
    Line,
    NoLine,
    TensorOperand,
    integer,
    number,
    operand,
    spread,
)
from graphpickle.tools.flexflow.rules import LineRule, LineRules
from graphpickle.tools.flexflow.shapes import Shape, broadcast, differ, ranked

RULES = LineRules()

_SWAPPED = "FlexFlow always puts the tensor on the left of the number"

Term = TensorOperand | float


def _unary(op: str, *fields: float) -> LineRule:
    return lambda input, inplace=False: Line(op, [operand(input)], fields, in_place=bool(inplace))


relu = RULES.add("relu")(_unary("RELU"))
sigmoid = RULES.add("sigmoid", torch.special.expit)(_unary("SIGMOID"))
tanh = RULES.add("tanh")(_unary("TANH"))
RULES.add("rsqrt")(_unary("RSQRT"))
RULES.add("neg", "negative", operator.neg)(_unary("SCALAR_MULTIPLY", -1.0))
RULES.add("square")(_unary("POW", 2.0))
RULES.add("sqrt")(_unary("POW", 0.5))


@RULES.add("elu")
def _scaled_elu(input: TensorOperand, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Line:
    return elu(input, alpha).unless((scale, input_scale) != (1, 1), "FlexFlow's ELU has no scale")


@RULES.add(F.elu)
def elu(input: TensorOperand, alpha: float = 1, inplace: bool = False) -> Line:
    line = Line("ELU", [operand(input)], in_place=bool(inplace))
    return line.unless(number(alpha) != 1, f"FlexFlow's ELU has alpha 1, not {alpha}")


@RULES.add("gelu")
def gelu(input: TensorOperand, approximate: str = "none") -> Line:
    return Line("GELU", [operand(input)]).unless(approximate != "none", "FlexFlow has no GELU variants")


@RULES.add("softmax", torch.special.softmax)
def softmax(input: TensorOperand, dim: int | None = None, dtype: torch.dtype | None = None) -> Line:
    line = Line("SOFTMAX", [operand(input)], dtype=dtype)
    rank = input.shape.rank
    if rank is None:
        return line.unless(dim != -1, f"FlexFlow's softmax takes the last axis; this has dim={dim}, and {NEEDS_SHAPES}")
    axis = (0 if rank in (0, 1, 3) else 1) if dim is None else integer(dim)  # Torch's rule for an implicit axis.
    return line.unless(axis not in (-1, rank - 1), f"FlexFlow's softmax takes the last axis, not axis {axis}")


@RULES.add(F.softmax)
def _functional_softmax(
    input: TensorOperand, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Line:
    return softmax(input, dim, dtype)


def _commutative(op: str, a: Term, b: Term, alpha: float = 1) -> Line:
    if _is_tensor(a) and _is_tensor(b):
        line = Line(op, [operand(a), operand(b)], shape=broadcast(a.shape, b.shape))
        return line.unless(alpha != 1, "FlexFlow's ADD has no alpha")
    if _is_tensor(a):
        return _with_scalar(f"SCALAR_{op}", a, number(b) * number(alpha))
    return _with_scalar(f"SCALAR_{op}", b, a).unless(alpha != 1, "FlexFlow's ADD has no alpha")


def _ordered(op: str, what: str, a: Term, b: Term) -> Line:
    if _is_tensor(a) and _is_tensor(b):
        raise NoLine(f"FlexFlow's reader has no {what} of two tensors")
    return _with_scalar(op, a, b) if _is_tensor(a) else _with_scalar(op, b, a).unless(True, _SWAPPED)


def _with_scalar(op: str, tensor: Term, scalar: Term) -> Line:
    return Line(op, [operand(tensor)], [float(number(scalar))])


def _is_tensor(value: object) -> TypeGuard[TensorOperand]:
    """A weight counts too, so that `operand` can refuse it by name."""
    return isinstance(value, (TensorOperand, torch.Tensor))


@RULES.add("add", operator.add, operator.iadd)
def _add(input: Term, other: Term, alpha: float = 1) -> Line:
    return _commutative("ADD", input, other, alpha)


@RULES.add("mul", "multiply", operator.mul, operator.imul)
def _multiply(input: Term, other: Term) -> Line:
    return _commutative("MULTIPLY", input, other)


@RULES.add("sub", "subtract", operator.sub, operator.isub)
def _subtract(input: Term, other: Term, alpha: float = 1) -> Line:
    return _ordered("SCALAR_SUB", "difference", input, other if _is_tensor(other) else number(other) * number(alpha))


@RULES.add("rsub")
def _subtract_from(input: Term, other: Term, alpha: float = 1) -> Line:
    return _subtract(other, input, alpha)


@RULES.add("div", "divide", "true_divide", operator.truediv, operator.itruediv)
def _divide(input: Term, other: Term, rounding_mode: str | None = None) -> Line:
    return _ordered("SCALAR_TRUEDIV", "quotient", input, other).unless(rounding_mode, "FlexFlow does not round")


@RULES.add("floor_divide", operator.floordiv)
def _floor_divide(input: TensorOperand, other: TensorOperand) -> Line:
    return _divide(input, other, "floor")


@RULES.add("pow", operator.pow, operator.ipow)
def _power(input: Term, exponent: Term) -> Line:
    return _ordered("POW", "power", input, exponent)


@RULES.add("matmul", "bmm", "mm", torch.linalg.matmul, operator.matmul)
def _matmul(input: TensorOperand, other: TensorOperand | None = None, mat2: TensorOperand | None = None) -> Line:
    inputs = [operand(input), operand(other if mat2 is None else mat2)]
    a, b = (side.shape for side in inputs)
    leading_sizes_differ = any(map(differ, reversed(a.sizes[:-2]), reversed(b.sizes[:-2])))
    broadcasts = differ(a.rank, b.rank) or leading_sizes_differ or 1 in (a.rank, b.rank)
    # FlexFlow itself rejects unequal ranks, so one known rank gives the result's.
    known = a if a.ranked else b
    shape = Shape() if broadcasts else Shape((*known.sizes[:-2], a.size(-2), b.size(-1)), known.ranked)
    problem = "FlexFlow multiplies only matrices with equal ranks and equal leading sizes"
    return Line("BATCH_MATMUL", inputs, shape=shape).unless(broadcasts, problem)


@RULES.add("mean")
def _mean(
    input: TensorOperand, dim: ByAxis | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Line:
    shape = operand(input).shape
    axes = [0] if dim is None and shape.rank == 1 else spread([dim])
    if len(axes) != 1 or axes[0] is None:
        raise NoLine("FlexFlow's MEAN takes exactly one axis; take one mean after another")
    axis = shape.position(integer(axes[0]))
    dropped = ranked(*shape.sizes[:axis], *shape.sizes[axis + 1 :]) if shape.ranked else Shape()
    # The reader keeps the axis if there is any flag at all, even "False".
    fields, result = ([axis, True], shape.resized(axis, 1)) if keepdim else ([axis], dropped)
    problem = f"FlexFlow counts this axis from the front, and {NEEDS_SHAPES}"
    return Line("MEAN", [input], fields, result, dtype).unless(axis < -1, problem)


# The reader passes these through. The writer refuses any line whose dtype is not that of its input.


@RULES.add("float")
def _float(input: TensorOperand, memory_format: object = None) -> Line:
    return Line("FLOAT", [operand(input)], dtype=torch.float32, is_view=True)


@RULES.add("to", "type")
def _to(input: TensorOperand, *targets: object, **options: object) -> Line:
    given = [*targets, *options.values()]
    dtypes = [value.dtype if _is_tensor(value) else value for value in given]
    dtype = next((value for value in dtypes if isinstance(value, torch.dtype)), operand(input).dtype)
    if not given or any(isinstance(value, type) or (isinstance(value, str) and "Tensor" in value) for value in given):
        raise NoLine("FlexFlow has no tensor types; use .to(dtype)")
    return Line("TO", [operand(input)], [dtype], dtype=dtype, is_view=True)


def _cast(dtype: torch.dtype) -> LineRule:
    return lambda input, memory_format=None: _to(input, dtype)


for _name in ("double", "half", "bfloat16", "long", "int", "bool"):
    RULES.add(_name)(_cast(getattr(torch, _name)))


@RULES.add("type_as")
def _type_as(input: TensorOperand, other: TensorOperand) -> Line:
    if isinstance(other, torch.Tensor):
        return _to(input, other)
    return Line("TYPE_AS", [operand(input), operand(other)], dtype=other.dtype, is_view=True)
