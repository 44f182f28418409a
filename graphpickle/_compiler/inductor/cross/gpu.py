"""Answering, from a description, what Inductor and Triton would ask a GPU and its driver."""

import contextlib
import importlib
import operator
import re
import subprocess
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface, caching_worker_device_properties
from torch._inductor.fx_passes import joint_graph, pad_mm
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from graphpickle._compiler.inductor.cross.attention import fused_attention
from graphpickle._compiler.inductor.patches import replaced
from graphpickle._compiler.targets import Target
from graphpickle.errors import CompileError

Report = Callable[[str], None]

# These choose code by whether there is a GPU. The rest of torch would go on to use it.
_GENERATORS = ("torch._inductor.", "torch._dynamo.device_interface", "torch._meta_registrations", "torch.utils._triton")

# What torch works out once in a process. A release may lack any of them.
_REMEMBERED = {
    "torch._inductor.codegen.cuda.cuda_env": "get_cuda_arch",
    "torch._inductor.codecache": "CacheBase.get_system",
    "torch._inductor.kernel.mm": "_is_sm7x_or_older_gpu",
    "torch._inductor.runtime.hints": "DeviceProperties.create",
    "torch._inductor.utils": "get_gpu_type is_big_gpu get_max_num_sms using_b200 get_device_tflops",
    "torch.utils._triton": "has_triton has_triton_tma_device has_triton_stable_tma_api triton_backend "
    "triton_hash_with_backend has_datacenter_blackwell_tma_device _device_supports_tma "
    "_device_supports_tensor_descriptor",
}

_LEAST_COMPUTE_BOUND = 4  # multiplications for each element; below that, Inductor pads on no GPU
_GENERATIONS_WITH_CUDNN_FIRST = (9, 10)


@contextlib.contextmanager
def described_gpus(target: Target, indices: list[int], report: Report) -> Iterator[None]:
    """`indices` are those that the program uses. `report` gets each way in which a build there could be better."""
    gpus = {index: types.SimpleNamespace(**target.gpu(index), gcnArchName="") for index in indices}
    first = gpus[indices[0]]

    def may_pad(m: int, k: int, n: int, *_: object) -> bool:
        if m * k * n > _LEAST_COMPUTE_BOUND * (m * k + k * n + m * n):
            report("a matrix product has odd sizes, and only timing it there can tell whether padding would pay")
        return False

    def in_place_of_loading(tuner: Any) -> None:
        if not tuner.is_statically_launchable():
            report("a kernel goes through Triton's own launcher, which that machine has to build with a C compiler")
        _count_registers(tuner)

    def note_half_precision() -> None:
        if target.has_cudnn_attention and first.major in _GENERATIONS_WITH_CUDNN_FIRST:
            report("attention uses torch's own fused kernel, where that GPU may choose cuDNN's")

    with (
        _answering_for(gpus),
        _without_remembered_answers(),
        mock.patch.object(triton.runtime.driver, "_active", _Driver(first)),
        replaced(triton_helpers, "set_driver_to_gpu", lambda: None),
        replaced(CachingAutotuner, "_make_launchers", in_place_of_loading),
        replaced(joint_graph, "constant_fold_uniform_value", _on_the_host(joint_graph.constant_fold_uniform_value)),
        replaced(pad_mm, "is_mm_compute_bound", may_pad),
        fused_attention(first.major, note_half_precision),
    ):
        yield


@contextlib.contextmanager
def _answering_for(gpus: Mapping[int, types.SimpleNamespace]) -> Iterator[None]:
    current = next(iter(gpus))

    def properties(device: Any = None) -> types.SimpleNamespace:
        index: Any = device if device is None or isinstance(device, int) else torch.device(device).index
        return gpus[index if index in gpus else current]  # some callers ask for GPU 0, whichever is in use

    def is_available() -> bool:
        caller = sys._getframe(2)  # past `replaced`
        return caller.f_globals.get("__name__", "").startswith(_GENERATORS)

    def refuse() -> NoReturn:
        raise CompileError(
            "Inductor needs the GPU itself for this program, to time a choice or to compute a constant",
            remedy="Compile it on that machine, without a target.",
        )

    answers: dict[str, Callable[..., object]] = {
        "get_device_properties": properties,
        "current_device": lambda: current,
        "device_count": lambda: max(gpus) + 1,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or gpus[current].major >= 8,
    }
    guards: dict[str, Callable[..., object]] = {
        "_exchange_device": lambda _: -1,
        "_maybe_exchange_device": lambda _: -1,
    }
    with contextlib.ExitStack() as stack:
        for name, answer in (answers | guards | {"is_available": is_available, "_lazy_init": refuse}).items():
            stack.enter_context(replaced(torch.cuda, name, answer))
        for name, answer in answers.items():  # this class took torch's functions when it was imported
            stack.enter_context(replaced(CudaInterface, name, answer))
        stack.enter_context(mock.patch.dict(caching_worker_device_properties, clear=True))
        yield


@contextlib.contextmanager
def _without_remembered_answers() -> Iterator[None]:
    """The builder's must not reach the kernels, nor the description's a later compilation."""

    def forget() -> None:
        for home, names in _REMEMBERED.items():
            for name in names.split():
                with contextlib.suppress(AttributeError):
                    operator.attrgetter(name)(importlib.import_module(home)).cache_clear()

    forget()
    try:
        yield
    finally:
        forget()


class _Driver(CudaDriver):
    def __init__(self, gpu: types.SimpleNamespace) -> None:
        """Triton's own builds a library that links to the GPU's driver."""
        self._target = GPUTarget("cuda", gpu.major * 10 + gpu.minor, gpu.warp_size)

    def get_current_target(self) -> GPUTarget:
        return self._target


def _count_registers(tuner: Any) -> None:
    """Inductor adds a smaller configuration for a reduction that needs many. It would ask the loaded kernel."""
    for result in tuner.compile_results if tuner.heuristic_type is HeuristicType.REDUCTION else ():
        if path := getattr(result.kernel, "cubin_path", None):
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            result.kernel.n_regs = max(map(int, re.findall(r"\bREG:(\d+)", usage)))


def _on_the_host(fold: Callable[..., object]) -> Callable[..., object]:
    """Inductor finds tensors that hold one value by computing an element of each, which the host can do as well."""

    class OnHost(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs or {}))
            return func(*args, **kwargs)

    def fold_on_host(*args: Any, **kwargs: Any) -> object:
        with OnHost():
            return fold(*args, **kwargs)

    return fold_on_host
