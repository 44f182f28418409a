"""Tries the cache on a torch that it was not tested with, before any entry is used.

The cache learns what a trace reads by listening inside torch. If a new torch no longer passes one of those places,
nothing fails, but keys shrink. So each listener must fire here, and each change must be noticed.
"""

import functools
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from graphpickle._compiler import Bypass, support
from graphpickle.cache.entry import entry_name
from graphpickle.cache.policy import Policy, log
from graphpickle.cache.reasons import reason_for
from graphpickle.cache.stores.folder import Folder
from graphpickle.cache.stores.store import Store

KIND = "self-test"
_SECONDS_TO_RETRY = 24 * 3600

# It is compiled as a file outside the package, so that it counts as the user's code.
_PROGRAM = """
import torch
def step(x, layer):
    y = layer(x) * settings.scale * getattr(settings, "ex" + "tra", 1) * len({"a", "b"})
    torch._dynamo.graph_break()
    return torch.nn.functional.relu(y) + 1
def train(optimizer):
    optimizer.step()
class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.aten.sin(torch.ops.aten.cos.default(x)) * settings.scale
"""

_failures: dict[str, str] = {}
"""By installation: empty if it passed."""


def require_working_torch(policy: Policy) -> None:
    """Raise Bypass unless this torch has all that the cache needs, and is either tested or passes the self-test."""
    support.require()
    if support.is_tested() or policy.is_self_test:
        return
    from graphpickle._compiler.introspect import state
    from graphpickle.cache.keys.environment import installation

    name = entry_name(KIND, repr(installation()))
    remembered = next((found.body.decode() for found in policy.store.copies(name, KIND) if found.authentic), None)
    if remembered is None:
        if reason := "it is compiled inside a trace" if torch.compiler.is_compiling() else state.unusual_mode():
            raise Bypass(reason)
        if name not in _failures:
            _failures[name] = _run()
        remembered = _failures[name]
        policy.store.write(
            name, KIND, f"torch {torch.__version__}", remembered.encode(), _SECONDS_TO_RETRY if remembered else None
        )
    if remembered:
        raise Bypass(f"torch {torch.__version__} fails the cache's self-test, since {remembered}. Upgrade graphpickle")


def _run() -> str:
    """What went wrong, or an empty string."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            return _first_failure(folder)
    except Exception as error:
        return f"it raised {reason_for(error)}"
    finally:
        log.setLevel(level)


def _first_failure(folder: str) -> str:
    from graphpickle.cache.compile.wrappers import cached_compile
    from graphpickle.cache.export import cached_export

    file = Path(folder, "self_test.py")
    file.write_text(_PROGRAM)
    store, x = Store(Folder(Path(folder, "cache"), 1 << 30), None, os.urandom(16), None), torch.ones(2, device="cpu")
    policy = Policy(store, verify=False, on_miss="build")
    policy.is_self_test, policy.is_disabled = True, False

    def compiled(function: Callable[..., object]) -> Callable[..., torch.Tensor]:
        return cached_compile(policy, function, {"backend": "aot_eager"})

    for settings, is_stored in (
        (SimpleNamespace(scale=2), False),
        (SimpleNamespace(scale=2), True),
        (SimpleNamespace(scale=2, extra=3), False),
    ):
        program: dict[str, Any] = {"__name__": "self_test", "settings": settings}
        misses = policy.misses
        exec(compile(_PROGRAM, file, "exec"), program)
        layer, model = torch.nn.LazyLinear(2, device="cpu"), program["Model"]()
        pairs = [(compiled(program["step"])(x, layer), program["step"](x, layer))]
        pairs.append((cached_export(policy, model, (x,), None, (), {}).module()(x), model(x)))
        if not all(torch.allclose(*pair) for pair in pairs):
            return "a result was wrong"
        if (policy.misses == misses) != is_stored:
            return "an unchanged program missed" if is_stored else "a changed program hit"
    layer.weight.grad = torch.ones_like(layer.weight)
    compiled(functools.partial(program["train"], torch.optim.Adam([layer.weight])))()
    silent = sorted(support.HOOK_POINTS.keys() - policy.heard)
    return f"the hook point `{silent[0]}` never fired" if silent else ""
