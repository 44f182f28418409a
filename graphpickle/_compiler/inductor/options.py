"""Inductor's options for a compiled program: checking the user's, and adding those that it cannot do without."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch
import torch._inductor.config

from graphpickle.errors import UsageError

_FIXED = {
    "freezing": (False, "it would build a second copy of the weights into the kernels"),
    "triton.cudagraphs": (False, "CUDA graphs belong to one process"),
    "fx_wrapper": (False, "that wrapper cannot be stored"),
    "benchmark_harness": (False, "the harness is never run"),
    "size_asserts": (True, "they are what notices an operator whose result is laid out unlike its fake kernel's"),
    "fx_graph_cache": (False, "that cache's key overlooks how these kernels are generated"),
    "fx_graph_remote_cache": (False, "that cache's key overlooks how these kernels are generated"),
}


# These time kernels, which takes the machine that is to run them.
_TIMING = (
    "max_autotune max_autotune_gemm max_autotune_pointwise coordinate_descent_tuning benchmark_fusion "
    "benchmark_combo_kernel combo_kernel_compile_time_autotune triton.autotune_at_compile_time"
).split()


def inductor_settings(options: Mapping[str, object], *, is_for_target: bool) -> dict[str, object]:
    known: Any = torch._inductor.config.get_config_copy()  # type: ignore[attr-defined]
    given = {name.strip().replace("-", "_"): value for name, value in options.items()}
    for name, value in given.items():
        if name not in known:
            close = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, known, 1))
            raise UsageError(
                f"Inductor has no option {name!r}", remedy=f"torch._inductor.list_options() lists them.{close}"
            )
        if type(known[name]) in (bool, int) and not isinstance(value, int | None):
            raise UsageError(f"the option {name} got {value!r}", remedy=f"Pass a value such as {known[name]!r}.")
        if name in _FIXED and value != _FIXED[name][0]:
            raise UsageError(f"{name}={value!r} is not possible: {_FIXED[name][1]}", remedy="Leave it out.")
    if is_for_target:
        if timing := [name for name in _TIMING if given.get(name, known.get(name))]:
            raise UsageError(
                f"Inductor's option {timing[0]} times kernels, which cannot be done for another machine",
                remedy=f"Pass the option {timing[0]}=False, since a library such as torchao may have set it. "
                "Or compile on that machine, without a target.",
            )
        given["compile_threads"] = 1  # Inductor's workers would know nothing of the target
    return {"cpp_wrapper": False, **given, **_threads(given), **{name: value for name, (value, _) in _FIXED.items()}}


def _threads(given: Mapping[str, Any]) -> dict[str, object]:
    """Their number is the server's to choose, unless an option fixes it or tunes the kernels for it."""
    is_tuned = any(value for name, value in given.items() if name.startswith("max_autotune"))
    asked = given.get("cpp.threads") or 0
    count = asked if asked > 0 else torch.get_num_threads()
    if given.get("cpp.dynamic_threads", not is_tuned and asked <= 0):
        # Told of one thread, Inductor lets every thread of a parallel region repeat a scalar's update.
        return {"cpp.dynamic_threads": True, "cpp.threads": max(count, 2)}
    return {"cpp.dynamic_threads": False, "cpp.threads": count}
