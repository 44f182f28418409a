"""Simulated H100s. They need Linux, Python 3.11 or later, a CUDA build of torch, Triton and a C compiler.

torch, Inductor, Triton and ptxas run unchanged. Three things stand in for the hardware:

- A preloaded library answers for CUDA's runtime and driver. Its device memory is host memory.
- A launch interprets the Triton IR that belongs to the very cubin which was loaded.
- ATen's CUDA operators run their CPU kernels on that memory.

So values are real, but times mean nothing, streams never overlap, and no machine code runs. Keep tensors small.
"""

import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

DEVICE_BYTES = 1 << 34
MAX_DEVICES = 8

_HERE = Path(__file__).resolve().parent


def environment(gpus=1, log=None):
    """The variables under which a process sees the GPUs. It appends what it asks of the driver to the file `log`."""
    home = _home()
    return {
        "LD_PRELOAD": str(home / "libcuda.so.1"),
        "TRITON_LIBCUDA_PATH": str(home),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")])),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # torch's own Python kernels for CUDA cannot fall back on the simulator's
        "SIMULATED_GPU_HOME": str(home),
        "SIMULATED_GPU_COUNT": str(gpus),
        **({"SIMULATED_GPU_LOG": os.path.abspath(log)} if log else {}),
    }


def without_gpus(variables):
    """These variables for a process that has no GPU, simulated or real."""
    simulated = ("LD_PRELOAD", "TRITON_LIBCUDA_PATH", "SIMULATED_GPU_HOME") if "SIMULATED_GPU_HOME" in variables else ()
    return {name: value for name, value in variables.items() if name not in simulated} | {"CUDA_VISIBLE_DEVICES": ""}


def add_torch_plugin(folder, name, function):
    """With `folder` on its path, a process calls `function` as it finishes importing torch."""
    (plugin := folder / f"{name}-0.dist-info").mkdir(parents=True, exist_ok=True)
    (plugin / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(f"[torch.backends]\n{name} = {function}\n")


def _home():
    """The folder of the built driver. It also remembers the IR of each cubin, for processes that get only the cubin."""
    packages = Path(importlib.util.find_spec("triton").origin).parents[1]
    version = hashlib.sha256(bytes(_HERE) + bytes(packages) + (_HERE / "driver.c").read_bytes()).hexdigest()[:12]
    home = Path(tempfile.gettempdir(), f"simulated-gpu-{os.getuid()}-{version}")
    if not (home / "libcuda.so.1").exists():
        add_torch_plugin(home, "simulated_gpu_plugin", "simulated_gpu_plugin.operators:attach")
        # Under a name of its own, since torch is imported before the repository is on the path.
        if not (package := home / "simulated_gpu_plugin").is_symlink():
            package.symlink_to(_HERE)
        # The headers of torch's own CUDA come first, since Triton's may be of an older one, with other structs.
        headers = [f"-I{packages / folder}" for folder in ("nvidia/cu13/include", "triton/backends/nvidia/include")]
        flags = [*headers, f"-DMAX_DEVICES={MAX_DEVICES}", f"-DDEVICE_BYTES={DEVICE_BYTES}UL", "-w", "-fPIC"]
        unfinished = home / f"{os.getpid()}.so"
        link = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", unfinished]
        subprocess.run(["cc", *flags, _HERE / "driver.c", *link], check=True)
        unfinished.replace(home / "libcuda.so.1")
    return home
