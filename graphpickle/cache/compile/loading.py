"""Making a stored graph ready to run, which is all that a frame's hit needs of it."""

import dataclasses

from graphpickle._compiler.inductor import forms
from graphpickle._compiler.inductor.forms import Compiled
from graphpickle._compiler.inductor.runtime import gpu_kernels_in
from graphpickle._compiler.introspect import state, values
from graphpickle.cache.compile import artifacts
from graphpickle.cache.compile.artifacts import Job, StoredGraph
from graphpickle.cache.keys.entries import write_entry
from graphpickle.cache.keys.manifests import Key
from graphpickle.cache.policy import log
from graphpickle.cache.reasons import reason_for

LABEL_PREFIX = "graph of "


def load_graph(job: Job, label: str, key: Key, stored: StoredGraph) -> Compiled:
    run = job.policy.loaded.get(key)
    if run is None:
        gpu = state.current_index("cuda") if stored.follows_device else None
        with values.outside_dispatch_modes():
            compiled = forms.restore(
                artifacts.unpickled(stored.form), stored.libraries, job.backend.inductor_settings, gpu
            )
        store_tuning(job, label, key, stored, compiled)
        run = job.policy.loaded[key] = as_function(compiled, stored.follows_device)
    return run


def as_function(compiled: Compiled, follows_device: bool) -> Compiled:
    """A plain function, which can be referred to weakly."""
    return forms.on_gpu(compiled, state.current_index("cuda")) if follows_device else lambda *args: compiled(*args)


def store_tuning(job: Job, label: str, key: Key, stored: StoredGraph, compiled: Compiled) -> None:
    """GPU kernels are tuned when they first run, after their entry was written. It is then written with the winners."""
    if not gpu_kernels_in(stored.libraries) or job.policy.on_miss != "build":
        return
    from graphpickle._compiler.inductor.bundles import after_first_runs
    from graphpickle._compiler.inductor.capture import tuned_kernels

    store, tuned = job.policy.store, dataclasses.replace(stored)

    def write_winners() -> None:
        try:
            if winners := tuned_kernels(tuned.libraries):
                tuned.libraries = tuned.libraries | winners
                write_entry(store, artifacts.KIND, LABEL_PREFIX + label, key, artifacts.pack(tuned))
        except Exception as error:  # This runs inside the program's own call.
            log.warning("the tuning of %s is not stored: %s", label, reason_for(error))

    after_first_runs(compiled, write_winners)
