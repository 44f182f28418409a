"""Tuning a compiled program's GPU kernels as they are built, so that its file holds the winners.

Inductor launches each kernel once on made-up tensors, which needs neither the weights nor example inputs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch._inductor.config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from graphpickle._compiler.inductor import gpu_kernels
from graphpickle._compiler.inductor.capture import share_gpu_kernel
from graphpickle._compiler.inductor.patches import replaced


@contextlib.contextmanager
def tuning_while_compiling() -> Iterator[None]:
    launch_all, launch = PythonWrapperCodegen.generate_and_run_autotune_block, CachingAutotuner.run

    def tune(tuner: Any, *args: Any, **kwargs: Any) -> None:
        if "device_assert" in tuner.fn.src:
            # Made-up data may fail the check, which would disable the GPU for this process.
            tuner.launchers = tuner.launchers[:1]
        elif len(tuner.launchers) > 1 or not tuner.custom_kernel:  # a user's kernel may trust its data unchecked
            launch(tuner, *args, **kwargs)
        if gpu_kernels.can_store(tuner):
            # A copy, since Inductor gives the original its other configurations back as it imports the finished module.
            share_gpu_kernel(gpu_kernels.unpack(gpu_kernels.pack(tuner)))

    def tune_all(wrapper: PythonWrapperCodegen) -> None:
        with replaced(CachingAutotuner, "run", tune):
            launch_all(wrapper)

    with (
        torch._inductor.config.patch({"triton.autotune_at_compile_time": True}),
        replaced(PythonWrapperCodegen, "generate_and_run_autotune_block", tune_all),
    ):
        yield
