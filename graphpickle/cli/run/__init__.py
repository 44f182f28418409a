"""`graphpickle run`: a program whose every torch.compile goes through a cache.

The command becomes the program, so its process id, arguments, signals and exit status are its own. `startup/` goes on
PYTHONPATH, which is how the cache reaches the program and each Python process that it starts.
"""

from graphpickle.cli.run.command import run

__all__ = ["run"]
