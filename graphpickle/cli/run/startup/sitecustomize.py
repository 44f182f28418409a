"""Every Python that starts under `graphpickle run` imports this, so it must be valid in any version, 2.7 included."""

import os
import sys

if __name__ == "sitecustomize":
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036
            import graphpickle_hook

            graphpickle_hook.install()
    finally:
        sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    # This file hides the installation's own. If there is none, `site` ignores the ImportError, as it always does.
    del sys.modules["sitecustomize"]
    import sitecustomize  # noqa: F401
