"""A backend that builds no C++, for the many tests of keys."""

from graphpickle.cache.compile.torch_private.backends import can_store_aot_eager

CHEAP = "aot_eager" if can_store_aot_eager() else "eager"
