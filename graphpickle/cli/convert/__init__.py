"""`graphpickle convert`."""

from graphpickle.cli.convert.command import run

__all__ = ["run"]
