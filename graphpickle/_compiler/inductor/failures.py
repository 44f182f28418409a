"""Making kernels raise where the graph does, and Inductor's would abort the process or return a value."""

import contextlib
import operator
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._inductor.codegen.cpp import KernelGroup

from graphpickle._compiler.inductor.patches import replaced

aten, prims = torch.ops.aten, torch.ops.prims

_TENSOR_DIVISIONS = (aten.div, aten.floor_divide, aten.fmod, aten.remainder, prims.div, prims.fmod, prims.remainder)
_NUMBER_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
# Inductor turns these into indexing, where a negative index counts from the end. Their index is the third argument.
_WITHOUT_NEGATIVE_INDICES = (
    *(aten.index_select.default, aten.index_add.default, aten.index_add_.default),
    *(aten.index_copy.default, aten.index_copy_.default),
)
_CHECKS_FEW_INDICES = torch.__version__ < "2.14"

_CHECK = re.compile(r"\bTORCH_CHECK\(|\bthrow\b")
_REGION = re.compile(r"^( *)#pragma omp parallel\b.*\n\1\{\n(?:.*\n)*?\1\}\n", re.MULTILINE)
_SHARED_WORK = re.compile(r"^ *#pragma omp (?:for|single)\b(?:.* collapse\((\d+)\))?.*\n", re.MULTILINE)
_OPENING = re.compile(r"^( *)\{\n", re.MULTILINE)

_BEFORE_REGION = "{ std::atomic<bool> has_failed{false}; std::exception_ptr failure;\n"
_AFTER_REGION = "if (has_failed) std::rethrow_exception(failure); }\n"
_BEFORE_WORK = "if (!has_failed.load(std::memory_order_relaxed)) try {\n"
_AFTER_WORK = "} catch (...) { if (!has_failed.exchange(true)) failure = std::current_exception(); }\n"


def add_checks(graph: fx.Graph) -> None:
    """For an exported graph: assert what eager operators check, and their lowerings do not."""
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target in _NUMBER_DIVISIONS and isinstance(node.args[1], fx.Node):
                is_nonzero = graph.call_function(operator.ne, (node.args[1], 0))
                graph.call_function(aten._assert_scalar.default, (is_nonzero, "ZeroDivisionError"))
            elif node.target in _WITHOUT_NEGATIVE_INDICES:
                _refuse_negative_index(node, 2)
            elif node.target is aten.one_hot.default and _CHECKS_FEW_INDICES and node.args[1:] not in ((), (-1,)):
                wrapped = graph.call_function(aten.remainder.Scalar, node.args)
                is_valid = graph.call_function(aten.eq.Tensor, (node.args[0], wrapped))
                are_valid = graph.call_function(aten.all.default, (is_valid,))
                graph.call_function(aten._assert_async.msg, (are_valid, "a class is out of range"))


def check_lookups(graph: fx.Graph) -> None:
    """For AOTAutograd's graph, in which losses and other operators have become these lookups."""
    for target, position in ((aten.embedding.default, 1), (aten.gather.default, 2)) if _CHECKS_FEW_INDICES else ():
        for node in graph.find_nodes(op="call_function", target=target):
            with graph.inserting_before(node):
                _refuse_negative_index(node, position)


def _refuse_negative_index(node: fx.Node, position: int) -> None:
    """It becomes one that is too large, which the kernel's own check refuses."""
    index: Any = node.args[position]
    is_negative = node.graph.call_function(aten.lt.Scalar, (index, 0))
    kind = {"dtype": index.meta["val"].dtype, "device": index.meta["val"].device}
    largest = node.graph.call_function(aten.full.default, ([], torch.iinfo(kind["dtype"]).max), kind)
    node.update_arg(position, node.graph.call_function(aten.where.self, (is_negative, largest, index)))


def divide_integers_eagerly(graph: fx.Graph) -> None:
    """For AOTAutograd's graph: leave each integer division that may be by zero to ATen. In a kernel it is a SIGFPE."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in _TENSOR_DIVISIONS:
            dtype, divisor = node.meta["val"].dtype, node.args[1]
            if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
                continue
            if not (type(divisor) is int and 0 < divisor <= torch.iinfo(dtype).max):
                node.meta["should_fallback"] = True


@contextlib.contextmanager
def raising_kernels() -> Iterator[None]:
    """A kernel checks each index that comes from data, such as a token's, and throws.

    But no exception may leave a loop or a block of OpenMP. So each of those catches its own, what remains is skipped,
    and the parallel region throws as it ends.
    """
    generate = KernelGroup.codegen_group

    def generate_raising(*args: Any, **kwargs: Any) -> str:
        return _REGION.sub(_raising_region, generate(*args, **kwargs))

    with replaced(KernelGroup, "codegen_group", generate_raising):
        yield


def _raising_region(region: re.Match[str]) -> str:
    code = region[0]
    if not _CHECK.search(code):
        return code
    for pragma in reversed(list(_SHARED_WORK.finditer(code))):
        start, end = _body_of(pragma, code)
        if _CHECK.search(code, 0, end):  # work that ends before the first check can neither throw nor be harmed
            code = code[:start] + _BEFORE_WORK + code[start:end] + _AFTER_WORK + code[end:]
    return _BEFORE_REGION + code + _AFTER_REGION


def _body_of(pragma: re.Match[str], code: str) -> tuple[int, int]:
    """Where its statements start and end. Of loops that are collapsed into one, only the innermost may have any."""
    opening = list(_OPENING.finditer(code, pragma.end()))[int(pragma[1] or 1) - 1]
    return opening.end(), code.index(f"\n{opening[1]}}}\n", opening.end() - 1) + 1
