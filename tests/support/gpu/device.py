"""What the driver passes on to Python: loading and launching kernels, and CUDA graphs."""

import ctypes
import hashlib
import itertools
import os
import re
import struct
import sys
import traceback
from pathlib import Path

import numpy as np

from . import DEVICE_BYTES
from .triton_ir import DTYPES, Program, last_type, parse


class Gpu:
    def __init__(self):
        self.home = Path(os.environ["SIMULATED_GPU_HOME"])
        self.driver = ctypes.PyDLL(str(self.home / "libcuda.so.1"))
        self.driver.unseen.argtypes, self.driver.unseen.restype = [ctypes.py_object], ctypes.py_object
        self.clock = ctypes.c_double.in_dll(self.driver, "clock_ms")
        self.capturing = ctypes.c_uint64.in_dll(self.driver, "capturing")
        self.handles, self.graphs = [None], {}
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
        self.callback = signature(self.driver.unseen(self.answer))
        ctypes.c_void_p.in_dll(self.driver, "python").value = ctypes.cast(self.callback, ctypes.c_void_p).value

    def answer(self, request, words):
        method = getattr(self, request.decode())
        try:
            return method(*words[: method.__code__.co_argcount - 1]) or 0
        except Exception:
            traceback.print_exc()
            return 719  # The launch failed.

    def hand_out(self, address, value):
        ctypes.c_uint64.from_address(address).value = len(self.handles)
        self.handles.append(value)

    def load_file(self, made, device, path):
        self.hand_out(made, (device, Path(os.fsdecode(ctypes.string_at(path))).read_bytes()))

    def load_image(self, made, device, image):
        programs, sections, *sizes = struct.unpack("<32xQQ6x4H", ctypes.string_at(image, 62))  # ELF's header
        size = max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])
        self.hand_out(made, (device, ctypes.string_at(image, size)))

    def find(self, made, module, name):
        """A cubin's IR is remembered, so that a process which was handed only the cubin can run it."""
        (device, cubin), name = self.handles[module], ctypes.string_at(name)
        known = self.home / f"{hashlib.sha256(cubin).hexdigest()}.ttir"
        if not known.exists():
            folders = [os.environ.get(variable) for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")]
            folders.append(sys.modules["triton"].knobs.cache.dir)
            files = (file for folder in filter(None, folders) for file in Path(folder).rglob("*.cubin"))
            source = next(file for file in files if file.stat().st_size == len(cubin) and file.read_bytes() == cubin)
            (unfinished := known.with_suffix(f".{os.getpid()}")).write_text(source.with_suffix(".ttir").read_text())
            unfinished.replace(known)
        self.driver.note(b"load", name)
        self.hand_out(made, (device, name, parse(known.read_text())))

    def launch(self, function, device, x, y, z, arguments):
        loaded_on, name, kernel = self.handles[function]
        if loaded_on != device:
            return 400  # The handle belongs to another context.
        values = {}
        for index, (parameter, kind) in enumerate(re.findall(r"(%[\w.$-]+): (\S+)", kernel.text)):
            dtype = np.dtype(DTYPES[last_type(kind)[1]])
            address = ctypes.c_uint64.from_address(arguments + 8 * index).value
            values[parameter] = np.frombuffer(ctypes.string_at(address, dtype.itemsize), dtype).reshape(())
        start = ctypes.c_uint64.in_dll(self.driver, "memory").value + device * DEVICE_BYTES
        memory = np.frombuffer((ctypes.c_char * DEVICE_BYTES).from_address(start), np.uint8)

        def run():
            with np.errstate(all="ignore"):
                for position in itertools.product(range(x), range(y), range(z)):
                    Program(values, position, (x, y, z), memory).run(kernel.regions[0])

        self.driver.note(b"launch", name)
        self.submit(run, 10 + 0.4 / (x * y * z))

    def submit(self, work, milliseconds):
        """Long times make an autotuner content with few repetitions."""
        if self.capturing.value:
            self.recorded.append(work)
        else:
            self.clock.value += milliseconds
            work()

    def capture(self, graph):
        self.recorded = self.graphs[graph] = []

    def replay(self, graph):
        for work in self.graphs[graph]:
            self.submit(work, 10)
