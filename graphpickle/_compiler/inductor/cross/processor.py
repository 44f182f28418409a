"""Building C++ kernels with only the instructions of a described x86 processor, older or newer than this one."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from torch._inductor import cpp_builder, cpu_vec_isa
from torch._inductor.codecache import CppPythonBindingsCodeCache

from graphpickle._compiler.inductor.patches import replaced
from graphpickle._compiler.targets import Target

# By Linux's name: the compiler's. The description's word is taken only for features that machine.py has confirmed.
_FLAGS = {
    **{name: name for name in "ssse3 popcnt avx avx2 fma f16c bmi2".split()},
    **{name: name for name in "avx512f avx512cd avx512dq avx512bw avx512vl avx512vbmi".split()},
    **{"pni": "sse3", "sse4_1": "sse4.1", "sse4_2": "sse4.2", "bmi1": "bmi", "abm": "lzcnt"},
    **{"avx512_vnni": "avx512vnni", "avx512_bf16": "avx512bf16"},
}
# By torch's name for a vector capability, best first: Inductor's class for it, and what that takes for granted.
_VECTORS = {
    "AVX512": (cpu_vec_isa.VecAVX512, {"avx512f", "avx512dq", "avx512vl", "avx512bw", "fma"}),
    "AVX2": (cpu_vec_isa.VecAVX2, {"avx2", "fma", "f16c"}),
}


@contextlib.contextmanager
def described_processor(target: Target) -> Iterator[None]:
    vectors, optimization_flags = _vectors_of(target), cpp_builder._get_optimization_cflags
    own = ["march=x86-64", "mtune=generic", *(f"m{flag}" for name, flag in _FLAGS.items() if name in target.features)]

    def flags(*args: Any, **kwargs: Any) -> tuple[list[str], list[str]]:
        compiling, linking = optimization_flags(*args, **kwargs)
        return [*(flag for flag in compiling if not flag.startswith("march=")), *own], linking

    with (
        replaced(cpp_builder, "_get_optimization_cflags", flags),
        replaced(cpu_vec_isa, "valid_vec_isa_list", lambda: vectors),
        replaced(cpu_vec_isa, "get_isa_from_cpu_capability", lambda *_: vectors[0]),  # it reads the builder's variable
        replaced(CppPythonBindingsCodeCache, "_load_library_inner", _without_loading),
    ):
        yield


def _vectors_of(target: Target) -> list[cpu_vec_isa.VecISA]:
    """Inductor's own objects ask this processor what it has, and run a trial on it."""
    names = list(_VECTORS)
    allowed = names[names.index(target.capability) :] if target.capability in names else []
    answers = {"__bool__": lambda _: True, "is_avx512_bf16_supported": lambda _: "avx512_bf16" in target.features}
    kinds = [kind for kind, needed in map(_VECTORS.__getitem__, allowed) if needed <= target.features]
    return [type(kind.__name__, (kind,), answers)() for kind in kinds]


def _without_loading(cache: Any, path: str, key: str) -> types.ModuleType:
    """Even a library's initialisation may use instructions that the builder lacks. Only its file is wanted."""

    def function(*_: object) -> NoReturn:
        raise RuntimeError("this kernel was built for another processor")

    module = types.ModuleType(key)
    module.__file__, function.__name__ = path, cache.entry_function
    setattr(module, cache.entry_function, types.MethodType(function, module))
    return module
