"""What `import torch` brings with it, and which further imports register torch's own operators."""

import re
import sys

from graphpickle._torch.operators import _REGISTERING_MODULES

LOADED_WITH_TORCH = re.compile(r"torch(\.(nn|nn\.functional|linalg|fft|special|sparse|return_types|_C(\..*)?))?")


def registering_modules(namespace: str) -> list[str]:
    """The modules of torch that may have registered an operator of this namespace in this process."""
    return [module for module in _REGISTERING_MODULES.get(namespace, ()) if module in sys.modules]


PUBLIC_IN_GUARDS = {"inf": "math.inf", "torch._sym_sqrt": "math.sqrt", "cast_symbool_to_symint_guardless": "int"}
"""What to write for the names in an exported program's guards that only torch's own namespace has."""
