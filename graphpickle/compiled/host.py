"""This machine's description, for the command, which does not reach under the library."""

from graphpickle._compiler.machine import describe_host

__all__ = ["describe_host"]
