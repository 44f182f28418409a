"""Which devices this machine really has."""

import importlib.util

import pytest
import torch


def has_device(kind):
    if kind == "cuda":
        return torch.cuda.is_available()
    if kind == "npu":
        return importlib.util.find_spec("torch_npu") is not None and torch.npu.is_available()
    return kind == "cpu"


EVERY_DEVICE = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda), pytest.param("npu", marks=pytest.mark.npu)]

if __name__ == "__main__":
    found = (f"{kind.upper()} {'found' if has_device(kind) else 'absent'}" for kind in ("cpu", "cuda", "npu"))
    print(f"torch {torch.__version__}: {', '.join(found)}")
