"""Making a kernel raise where Inductor's would abort the process.

A kernel checks each index that comes from data, such as a token's, and throws. But no exception may leave a loop or a
block of OpenMP. So each of those catches its own, what remains is skipped, and the parallel region throws as it ends.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch._inductor.codegen.cpp import KernelGroup

_CHECK = "TORCH_CHECK("
_REGION = re.compile(r"^( *)#pragma omp parallel\b.*\n\1\{\n(?:.*\n)*?\1\}\n", re.MULTILINE)
_SHARED_WORK = re.compile(r"^ *#pragma omp (?:for|single)\b(?:.* collapse\((\d+)\))?.*\n", re.MULTILINE)
_OPENING = re.compile(r"^( *)\{\n", re.MULTILINE)

_BEFORE_REGION = "{ std::atomic<bool> has_failed{false}; std::exception_ptr failure;\n"
_AFTER_REGION = "if (has_failed) std::rethrow_exception(failure); }\n"
_BEFORE_WORK = "if (!has_failed.load(std::memory_order_relaxed)) try {\n"
_AFTER_WORK = "} catch (...) { if (!has_failed.exchange(true)) failure = std::current_exception(); }\n"


@contextlib.contextmanager
def raising_kernels() -> Iterator[None]:
    generate = KernelGroup.codegen_group

    def generate_raising(*args: Any, **kwargs: Any) -> str:
        return _REGION.sub(_raising_region, generate(*args, **kwargs))

    with mock.patch.object(KernelGroup, "codegen_group", generate_raising):
        yield


def _raising_region(region: re.Match[str]) -> str:
    code = region[0]
    if _CHECK not in code:
        return code
    for pragma in reversed(list(_SHARED_WORK.finditer(code))):
        start, end = _body_of(pragma, code)
        if code.find(_CHECK, 0, end) >= 0:  # work that ends before the first check can neither throw nor be harmed
            code = code[:start] + _BEFORE_WORK + code[start:end] + _AFTER_WORK + code[end:]
    return _BEFORE_REGION + code + _AFTER_REGION


def _body_of(pragma: re.Match[str], code: str) -> tuple[int, int]:
    """Where its statements start and end. Of loops that are collapsed into one, only the innermost may have any."""
    opening = list(_OPENING.finditer(code, pragma.end()))[int(pragma[1] or 1) - 1]
    return opening.end(), code.index(f"\n{opening[1]}}}\n", opening.end() - 1) + 1
