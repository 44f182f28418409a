"""One record for each type of device: all that a move knows of it beforehand, apart from its `rules`."""

import dataclasses
import re

import torch

ANY_ACCELERATOR = "accelerator"  # where a type of device is expected: every type that is an accelerator


@dataclasses.dataclass(frozen=True)
class Backend:
    """The defaults suit a plug-in of which nothing is known. What they leave open is asked of torch."""

    kind: str  # as in torch.device(kind)
    is_accelerator: bool = True  # its devices have indices
    plugin: str | None = None  # the package whose import tells torch of it
    has_method: bool = False  # a tensor moves there by the method of this name, as by x.cuda()

    # What works on this type alone. Leading underscores in names do not count.
    modules: tuple[str, ...] = ()  # every function in these
    namespaces: tuple[str, ...] = ()  # every operator in these, below torch.ops
    kernels: str | None = None  # the ATen operators whose names start with a match of this pattern

    is_complete: bool = False  # it has every dtype and sparse tensors, so a device need not be asked
    lacking_dtypes: tuple[str, ...] = ()  # for devices that are not here to be asked
    has_recurrent_layers: bool = False  # torch.lstm and the like; without them a layer is unrolled
    autocast_dtype: torch.dtype = torch.float16  # of a region that names none
    autocast_widens: bool = False  # a region may cast to float32 or float64

    def owns_kernel(self, name: str) -> bool:
        return self.kernels is not None and re.match(self.kernels, name.lstrip("_")) is not None


_RECORDS = (
    Backend(
        "cpu",
        is_accelerator=False,
        has_method=True,
        namespaces=("quantized", "mkl", "mkldnn", "mkldnn_prepacked", "onednn", "prepacked", "sparse"),
        kernels=r"\w*(mkldnn|nnpack|fbgemm|for_cpu|dyn_quant)|quantized_[lgr]",
        is_complete=True,
        has_recurrent_layers=True,
        autocast_dtype=torch.bfloat16,
    ),
    Backend(
        "cuda",
        has_method=True,
        modules=("torch.cuda",),
        kernels=r"cudnn_(?!is_acceptable)|miopen_|cslt_",
        is_complete=True,
        has_recurrent_layers=True,
        autocast_widens=True,
    ),
    Backend("hpu"),
    Backend("meta", is_accelerator=False, is_complete=True),
    Backend("mps", modules=("torch.mps",), kernels=r"mps_|\w*_for_mps", lacking_dtypes=("float64", "complex128")),
    Backend("mtia", has_method=True),
    Backend("npu", plugin="torch_npu", has_method=True, modules=("torch.npu", "torch_npu"), namespaces=("npu",)),
    Backend("xla"),
    Backend("xpu", has_method=True, modules=("torch.xpu",)),
)
BACKENDS = {backend.kind: backend for backend in _RECORDS}


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def backend_of(device: str) -> Backend:
    kind = kind_of(device)
    return BACKENDS.get(kind) or Backend(kind)


def is_accelerator(device: str) -> bool:
    return backend_of(device).is_accelerator


def is_at_home(home: str | None, kind: str) -> bool:
    """`home` is a type of device, or ANY_ACCELERATOR."""
    return home == kind or (home == ANY_ACCELERATOR and is_accelerator(kind))
