"""`graphpickle run`: a Python program whose every torch.compile goes through a cache.

The command becomes the program, so its arguments, signals and exit status are its own. `startup/` goes on PYTHONPATH,
which is how the cache also reaches each Python process that the program starts.
"""

from graphpickle.cli.run.command import run

__all__ = ["run"]
