"""Inductor's Triton kernels as bytes, and back.

Such a kernel is an autotuner: a few compiled configurations, which it times at its first launch. What is stored is the
configurations still in the running, so only the winner once it has run. A kernel that has been loaded never compiles.
"""

import contextlib
import copyreg
import hashlib
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.runtime.build
from torch._dynamo.device_interface import get_interface_for_device
from torch._inductor.runtime import compile_tasks
from torch._inductor.runtime.runtime_utils import (
    cache_dir,
    triton_cache_dir,
    triton_config_to_hashable,
    triton_hash_to_path_key,
)
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, TritonCompileResult

from graphpickle._compiler.inductor.patches import replaced
from graphpickle._compiler.inductor.runtime import GPU_PREFIX
from graphpickle._format.files import atomic_write

Kernel = Any
"""A CachingAutotuner, or a MultiKernelCall that chooses between several."""

_BINARIES = (".cubin", ".hsaco", ".zebin")
_SOURCE = ".ttir"  # it is small, and the only readable account of what a binary does

# What belongs to the builder's process or names its folders.
_NOT_OF_AN_AUTOTUNER = ("lock", "filename", "save_cache_hook", "compile_id", "_reload_kernel", "_cached_launcher")
_NOT_OF_A_FUNCTION = ("fn", "__globals__", "used_global_vals", "_hash_lock", "_repr", "repr", "device_caches")
_NO_FURTHER_SEARCH = {"coordinate_descent_tuning": False, "combo_tuning_groups": None}  # both compile as they go


class _Files(NamedTuple):
    """What an autotuner needs on disk."""

    cached: dict[str, bytes]  # by path in Triton's cache
    launchers: dict[str, bytes]  # by name: the Python extensions that Triton would otherwise build with a C compiler


def can_store(kernel: object) -> bool:
    """A device plug-in's subclass has state that we do not know, and a C++ wrapper names the files of its kernels."""
    return all(
        type(tuner) is CachingAutotuner
        and tuner.compile_results
        and tuner.fn.__module__.startswith(f"{compile_tasks.__name__}.")
        and tuner.device_props.type in ("cuda", "hip", "xpu")
        and not tuner.inductor_meta.get("store_cubin")
        for tuner in _autotuners(kernel)
    )


def digest_of(kernel: Kernel) -> str:
    """It stands for the kernel's source, which names the GPU's properties, and does not change with tuning."""
    # Inductor names each module for the hash of its source. An autotuner's own `kernel_hash` is empty for a template.
    sources = [(tuner.fn.__module__, tuner.fn.__name__) for tuner in _autotuners(kernel)]
    return GPU_PREFIX + hashlib.sha256(repr((sources, getattr(kernel, "arg_index", None))).encode()).hexdigest()


def choices_of(kernel: Kernel) -> str:
    """Text that changes when the kernel is tuned."""
    configs = [list(map(triton_config_to_hashable, _configs(tuner))) for tuner in _autotuners(kernel)]
    return repr((configs, getattr(kernel, "picked_kernel", None)))


def is_loaded(kernel: Kernel) -> bool:
    """One that was built for another machine is not."""
    return all(tuner.launchers for tuner in _autotuners(kernel))


def has_winner(kernel: Kernel) -> bool:
    return all(len(_configs(tuner)) == 1 for tuner in _autotuners(kernel))


def pack(kernel: Kernel) -> bytes:
    results = {tuner: [_result_for(tuner, config) for config in _configs(tuner)] for tuner in _autotuners(kernel)}
    buffer = io.BytesIO()
    _Pickler(buffer, results).dump((kernel, [tuple(_files_of(own)) for own in results.values()]))
    return buffer.getvalue()


def unpack(data: bytes) -> Kernel:
    """Load the kernel onto its GPU. This runs whatever the data asks, as the kernel would."""
    kernel, files = pickle.loads(data)
    for tuner, own in zip(_autotuners(kernel), files, strict=True):
        _load(tuner, _Files(*own))
    if not isinstance(kernel, CachingAutotuner):
        kernel.disable_cache = True  # its file of choices is named after the Python functions, which are not stored
    return kernel


def _autotuners(kernel: Kernel) -> list[Any]:
    return list(getattr(kernel, "kernels", [kernel]))


def _configs(tuner: Any) -> list[Any]:
    return [candidate.config for candidate in tuner.launchers or tuner.compile_results]


def _result_for(tuner: Any, config: Any) -> Any:
    wanted = triton_config_to_hashable(config)
    found = (result for result in tuner.compile_results if triton_config_to_hashable(result.config) == wanted)
    # A search keeps only its winner's launcher. Triton's cache has the binary.
    return next(found, None) or tuner._precompile_config(config)


class _Pickler(pickle.Pickler):
    """torch's own way to pickle an autotuner takes it apart, while another thread may be launching it."""

    def __init__(self, file: io.BytesIO, results: dict[Any, list[Any]]) -> None:
        super().__init__(file, protocol=5)
        self._results = results

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CachingAutotuner):
            state = vars(obj) | dict.fromkeys(_NOT_OF_AN_AUTOTUNER) | {"compile_results": self._results[obj]}
            state |= {"launchers": [], "_plugins": [], "benchmark_failure_reasons": {}}
            state["inductor_meta"] = obj.inductor_meta | _NO_FURTHER_SEARCH
        elif isinstance(obj, triton.JITFunction):
            state = vars(obj) | dict.fromkeys(_NOT_OF_A_FUNCTION) | {"file_name": ""}
        elif isinstance(obj, TritonCompileResult):
            state = obj.__getstate__()
            state["kernel"] |= {"_run": None, "asm": {}, "metadata_group": {}}
        else:
            return NotImplemented
        return copyreg.__newobj__, (type(obj),), state  # type: ignore[attr-defined]


def _files_of(results: list[Any]) -> _Files:
    files = _Files({}, {})
    for result in results:
        key = triton_hash_to_path_key(result.kernel.hash)
        # Inductor's workers may each use the folder of another device.
        folders = [Path(triton_cache_dir(0), key), *Path(cache_dir(), "triton").glob(f"*/{key}")]
        found = [path for folder in folders for path in folder.glob("*") if path.suffix in (*_BINARIES, _SOURCE)]
        if not any(path.suffix in _BINARIES for path in found):
            raise FileNotFoundError(f"the kernel {result.kernel.name} has been removed from {folders[0].parent}")
        files.cached.update({f"{key}/{path.name}": path.read_bytes() for path in found})
    # Most kernels are launched by torch itself. The others, such as a user's own, go through Triton's launcher.
    for launcher in filter(None, (getattr(result.kernel, "_run", None) for result in results)):
        for function in (triton.runtime.driver.active.utils.load_binary, getattr(launcher, "launch", None)):
            if path := getattr(getattr(function, "__self__", None), "__file__", None):
                files.launchers[Path(path).name.partition(".")[0]] = Path(path).read_bytes()
    return files


def _load(tuner: Any, files: _Files) -> None:
    index = tuner.device_props.index
    if index is None:  # it was compiled for whichever GPU is the current one
        index = get_interface_for_device(tuner.device_props.type.replace("hip", "cuda")).current_device()
    folder = Path(triton_cache_dir(index))
    for name, content in files.cached.items():
        if not (folder / name).exists():
            _write(folder / name, content)
    if not has_winner(tuner):
        _tune_once_per_machine(tuner)
    with _without_building(files.launchers, folder):
        tuner._make_launchers()


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(content)


def _tune_once_per_machine(tuner: Any) -> None:
    note = Path(cache_dir(), "graphpickle", f"{digest_of(tuner)}.winner")

    def text_of(config: Any) -> bytes:
        return repr(triton_config_to_hashable(config)).encode()

    def remember(config: Any, *_: object, **__: object) -> None:
        with contextlib.suppress(OSError):
            _write(note, text_of(config))

    tuner.save_cache_hook = remember
    with contextlib.suppress(OSError):
        winner = note.read_bytes()
        known = [result for result in tuner.compile_results if text_of(result.config) == winner]
        tuner.compile_results = known or tuner.compile_results


@contextlib.contextmanager
def _without_building(launchers: dict[str, bytes], folder: Path) -> Iterator[None]:
    """Hand Triton these extensions when it sets out to build them. It keeps them in `folder`."""
    build = triton.runtime.build._build

    def supply(name: str, source: str, workspace: str, *args: Any, **kwargs: Any) -> str:
        if name not in launchers:
            return build(name, source, workspace, *args, **kwargs)
        (path := Path(workspace, f"{name}.so")).write_bytes(launchers[name])
        return str(path)

    with replaced(triton.runtime.build, "_build", supply), triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(folder)  # its own default is in the home folder, which a server may lack
        yield
