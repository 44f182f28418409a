"""How Inductor is set up to build for this machine, or for a described one."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._inductor.codegen import triton as triton_codegen

from graphpickle._compiler.inductor.cross.processor import described_processor
from graphpickle._compiler.inductor.patches import replaced
from graphpickle._compiler.targets import Target

_LONGEST_NAME = 120  # Triton keeps 150 characters, and Inductor adds a prefix and a number


@contextlib.contextmanager
def building_for(
    target: Target | None, devices: Collection[torch.device], report: Callable[[str], None]
) -> Iterator[None]:
    """`report` gets each way in which the target's own build could be better."""
    gpus = sorted({device.index or 0 for device in devices if device.type == "cuda"})
    with contextlib.ExitStack() as stack:
        stack.enter_context(compile_lock)  # torch.compile in another thread must not meet these settings
        if target is not None and target.is_x86:
            stack.enter_context(described_processor(target))
        if gpus:
            stack.enter_context(_short_kernel_names())
        # These two need Triton, which a torch for the CPU comes without.
        if gpus and target is None:
            from graphpickle._compiler.inductor.tuning import tuning_while_compiling

            stack.enter_context(tuning_while_compiling())
        elif gpus and target is not None:
            from graphpickle._compiler.inductor.cross.gpu import described_gpus

            stack.enter_context(described_gpus(target, gpus, report))
        yield


def _short_kernel_names() -> contextlib.AbstractContextManager[None]:
    """A kernel is named after all that it fuses. Triton cuts the name of its file short, torch's launcher then misses
    the file, and Triton's own launcher has to be built with a C compiler.
    """
    name = triton_codegen.get_fused_kernel_name
    return replaced(triton_codegen, "get_fused_kernel_name", lambda *args: name(*args)[:_LONGEST_NAME])
