"""A server that a fleet shares, wrapped so that its failures cost a warning and a bounded wait.

When a request fails, a small read follows. If that fails too, the server is down (Unavailable), and gets no requests
for a while. Otherwise it has refused just that request (Refused), and later ones are still sent.
"""

import importlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from graphpickle._format.redaction import hide_secrets
from graphpickle.cache.entry import entry_name, read_header
from graphpickle.cache.stores import servers
from graphpickle.cache.stores.requests import NO_ENTRY, Overdue, run_request
from graphpickle.cache.stores.servers.base import Head, LeasingServer, Server
from graphpickle.errors import CacheError, InPython, Phrase

log = logging.getLogger("graphpickle.cache")

FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0

_LISTING_BYTES = 20 << 20
"""Listing all names gets the same deadline as reading an entry of this size."""

_SECRET_NAME = re.compile("pass|secret|token|key|sig|credential|auth|connection_string", re.IGNORECASE)

_of_parents: list[Server] = []
"""Clients that a forked child inherited. They are kept alive, or they would close the parent's connections."""

Result = TypeVar("Result")


class Unavailable(CacheError):
    """The server did not answer. The request may succeed later."""


class Refused(CacheError):
    """The server answers, but not this request. `cause` groups refusals, so that each kind is logged once."""

    cause = ""


class _Pause:
    """Exponential backoff: a time without requests, which doubles with each failure in a row."""

    def __init__(self) -> None:
        self.seconds, self._until = 0.0, 0.0

    @property
    def is_on(self) -> bool:
        return time.monotonic() < self._until

    def begin(self) -> None:
        self.seconds = min(max(2 * self.seconds, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        self._until = time.monotonic() + self.seconds


class SharedStore:
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        location, _, query = rest.partition("?")
        credentials, _, place = location.rpartition("@")
        before_last_at = rest.rpartition("@")[0]
        if re.search(r"[/?#]", before_last_at) and ":" in before_last_at:  # The end of the password is ambiguous.
            raise CacheError(
                f"the {scheme}:// URL has '/', '?' or '#' before an '@'",
                remedy=Phrase(
                    "Percent-encode the password, with %2F for '/', %3F for '?' and %23 for '#'",
                    InPython(", as urllib.parse.quote(password, safe='') does"),
                    ".",
                ),
            )
        if scheme.startswith(("redis", "http")) and re.match(r"[^/\[]*:[^/]*[^/\d]", place):  # It may be a password.
            remedy = f"Write {scheme}://user:password@host:port, with the parts that you need."
            raise CacheError(f"the port of the {scheme}:// URL is not a number", remedy=remedy)
        self.address = f"{scheme}://{place}"
        """The URL without its credentials and query."""
        self.url, self._timeout, self._options = f"{scheme}://{rest}", timeout, options
        self.identity = entry_name(self.address, *re.findall(r"\bdb=(\d+)", query), *_endpoints(scheme, options))
        """A hash that differs between servers, also where their addresses are the same."""
        self._hidden = [*_secrets_of_url(credentials, query), *_secret_options(options)]
        self._pause, self._pause_of_writes = _Pause(), _Pause()
        self._server, self._process = self._connect(), os.getpid()
        self.has_leases = isinstance(self._server, LeasingServer)

    @property
    def takes_writes(self) -> bool:
        return not self._pause.is_on and not self._pause_of_writes.is_on

    def read(self, name: str) -> bytes | None:
        return self.ask(lambda server: server.read(name), name=name)

    def write(self, name: str, data: bytes) -> None:
        expires = read_header(name, data).expires
        self.ask(lambda server: server.write(name, data, expires), size=len(data), writes=True)

    def delete(self, name: str) -> None:
        self.ask(lambda server: server.delete(name), writes=True)

    def names(self) -> list[str]:
        return self.ask(lambda server: server.names(), size=_LISTING_BYTES)

    def head(self, name: str) -> Head | None:
        return self.ask(lambda server: server.head(name))

    def ask(
        self, request: Callable[[Server], Result], *, name: str = NO_ENTRY, size: int = 0, writes: bool = False
    ) -> Result:
        """Run `request`, or raise Unavailable or Refused. `name` or `size` gives a large transfer more time."""
        if self._pause.is_on or (writes and self._pause_of_writes.is_on):
            raise Unavailable(f"the cache at {self.address} failed a moment ago", remedy="Try again later.")
        if self._process != os.getpid():  # Connections and event loops do not survive a fork.
            _of_parents.append(self._server)
            self._server, self._process = self._connect(), os.getpid()
        try:
            result = run_request(self._server, request, self._timeout, name, size)
        except Overdue as error:
            problem, cause, is_refusal = str(error), "overdue", writes and error.is_alive
            if is_refusal:
                self._pause_of_writes.begin()
        except Exception as error:
            problem, cause, is_refusal = self._redact(error), type(error).__name__, self._is_alive()
        else:
            self._note_success(writes)
            return result
        # Raised out here, so that the first error, which may quote a password, is not chained to it.
        raise self._refusal(problem, cause) if is_refusal else self._outage(problem)

    def _is_alive(self) -> bool:
        try:
            run_request(self._server, lambda server: server.head(NO_ENTRY), self._timeout)
        except Exception:
            return False
        return True

    def _note_success(self, writes: bool) -> None:
        if self._pause.seconds:
            log.info("the cache at %s answers again", self.address)
        self._pause.seconds = 0.0
        if writes:
            self._pause_of_writes.seconds = 0.0

    def _refusal(self, problem: str, cause: str) -> Refused:
        remedy = "Check this user's rights, and the server's free space and limits."
        error = Refused(f"a request to the cache at {self.address} failed ({problem})", remedy=remedy)
        error.cause = cause
        return error

    def _outage(self, problem: str) -> Unavailable:
        failure = f"the cache at {self.address} failed ({problem})"
        if not self._pause.is_on:  # Other threads meet the same outage.
            self._pause.begin()
            log.warning("%s; using only the local folder for %g s", failure, self._pause.seconds)
        return Unavailable(failure, remedy="Check the server, then try again.")

    def _connect(self) -> Server:
        kind = servers.SERVERS.get(self.url.partition("://")[0], servers.ANY_OTHER_SCHEME)
        try:
            module = importlib.import_module(f"{servers.__name__}.{kind.module}")
            server_class: type[Server] = getattr(module, kind.class_name)
            return server_class(self.url, self._timeout, self._options)
        except ImportError as error:
            problem, remedy = self._redact(error), f"Install that, or run: pip install '{kind.requirement}'"
        except Exception as error:
            problem = self._redact(error)
            remedy = "Pass a folder, or a URL such as redis://host:6379/0 or s3://bucket/path."
        # Raised out here, so that the first error, which may quote the URL, is not chained to it.
        raise CacheError(f"cannot open the cache at {self.address}: {problem}", remedy=remedy)

    def _redact(self, error: Exception) -> str:
        text = hide_secrets(f"{type(error).__name__}: {error}", [self.url])
        spellings = {spell(secret) for secret in self._hidden for spell in (str, unquote, quote)}
        for secret in sorted(spellings - {""}, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text.rstrip(".")


def _secrets_of_url(credentials: str, query: str) -> Iterator[str]:
    """The password, or a token given as the user, and each value in the query that is not a plain setting."""
    yield credentials.split(":", 1)[-1]
    for name, _, value in (field.partition("=") for field in re.split("[&#]", query)):
        if _SECRET_NAME.search(name) or not re.fullmatch(r"[\d.]{1,6}|true|false", value, re.IGNORECASE):
            yield value or name


def _endpoints(scheme: str, options: Mapping[str, Any]) -> Iterator[str]:
    """The options and environment variables that, with the URL, decide which server is used."""
    for name, value in sorted(options.items(), key=str):
        if isinstance(value, Mapping):
            yield from _endpoints("", value)
        elif name in ("endpoint_url", "account_name", "host", "port", "db"):
            yield str(value)
    if scheme.startswith("s3"):
        for variable in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "FSSPEC_S3_ENDPOINT_URL"):
            yield os.environ.get(variable, "")


def _secret_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            yield value
        elif isinstance(value, str):
            yield from re.findall(r"://[^:/@]*:(.*)@", value)
