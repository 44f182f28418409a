"""A backend that builds no C++, for the many tests of keys."""

from graphpickle._torch.compile_backends import can_store_aot_eager

CHEAP = "aot_eager" if can_store_aot_eager() else "eager"
