"""The kinds of server that a fleet can share. To add one, subclass `base.Server` and list its scheme in SERVERS."""

from typing import NamedTuple


class ServerKind(NamedTuple):
    module: str
    """In this package. It is imported only when a URL asks for it."""
    class_name: str
    requirement: str
    """What to install if the import fails."""


SERVERS = {
    "redis": ServerKind("redis", "RedisServer", "graphpickle[redis]"),
    "rediss": ServerKind("redis", "RedisServer", "graphpickle[redis]"),
    "unix": ServerKind("redis", "RedisServer", "graphpickle[redis]"),
}
"""By the scheme of the URL."""

ANY_OTHER_SCHEME = ServerKind("objects", "ObjectServer", "graphpickle[s3]")
