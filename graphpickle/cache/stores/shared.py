"""A server that a fleet shares, wrapped so that its failures cost a warning and a bounded wait."""

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar
from urllib.parse import unquote

from graphpickle.cache.stores.servers import REDIS_SCHEMES, ObjectServer, RedisServer, Server
from graphpickle.errors import CacheError

log = logging.getLogger("graphpickle.cache")

FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 60.0

Result = TypeVar("Result")


class Unavailable(CacheError):
    """The shared store did not answer."""


class SharedStore:
    def __init__(self, url: str, timeout: float, options: Mapping[str, Any]) -> None:
        scheme, _, rest = url.partition("://")
        scheme = scheme.lower()
        credentials, _, place = rest.rpartition("@")
        place, _, query = place.partition("?")
        self.address = f"{scheme}://{place}"
        """The URL without its credentials and query."""
        self.url, self._timeout, self._options = f"{scheme}://{rest}", timeout, options
        self._hidden = [credentials.split(":", 1)[-1], *re.findall(r"(?:password|secret|token)[^=&]*=([^&]*)", query)]
        self._hidden += _secret_options(options)
        self._pause, self._retry_at = 0.0, 0.0
        if re.search(r"[/?#]", credentials) and ":" in credentials:
            raise CacheError(
                f"the {scheme}:// URL has '/', '?' or '#' before an '@'. "
                "Percent-encode the password, as urllib.parse.quote(password, safe='') does."
            )
        self._server, self._process = self._connect(), os.getpid()

    def ask(self, request: Callable[[Server], Result]) -> Result:
        """Run `request`, or raise Unavailable. After a failure the server is left alone for a while."""
        if time.monotonic() < self._retry_at:
            raise Unavailable(f"the cache at {self.address} failed a moment ago. Try again later.")
        if self._process != os.getpid():  # Connections and event loops do not survive a fork.
            self._server, self._process = self._connect(), os.getpid()
        # A thread bounds the whole wait: socket timeouts cover neither name look-ups nor a trickle of bytes.
        answer: Future[Result] = Future()
        worker = threading.Thread(target=self._work, args=(request, answer), name="graphpickle-cache", daemon=True)
        worker.start()
        worker.join(self._timeout)
        if answer.done() and answer.exception() is None:
            if self._pause:
                log.info("the cache at %s answers again", self.address)
            self._pause = 0.0
            return answer.result()
        problem = self._redact(answer.exception()) if answer.done() else f"no answer in {self._timeout:g} s"
        self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        self._retry_at = time.monotonic() + self._pause
        log.warning(
            "the cache at %s failed (%s); using only the local folder for %g s", self.address, problem, self._pause
        )
        raise Unavailable(f"the cache at {self.address} failed ({problem}). Check the server, then try again.")

    def _work(self, request: Callable[[Server], Result], answer: Future[Result]) -> None:
        try:
            answer.set_result(request(self._server))
        except Exception as error:
            answer.set_exception(error)

    def _connect(self) -> Server:
        scheme = self.url.partition("://")[0]
        try:
            if scheme in REDIS_SCHEMES:
                return RedisServer(self.url, self._timeout, self._options)
            return ObjectServer(self.url, self._options)
        except ImportError as error:
            extra = "redis" if scheme in REDIS_SCHEMES else "s3"
            problem = f"{self._redact(error)}. Install that, or run: pip install 'graphpickle[{extra}]'"
        except (ValueError, TypeError) as error:
            problem = f"{self._redact(error)}. Pass a folder, or a URL such as redis://host:6379/0 or s3://bucket/path."
        # Raised out here, so that the first error, which may quote the URL, is not chained to it.
        raise CacheError(f"cannot open the cache at {self.address}: {problem}")

    def _redact(self, error: BaseException | None) -> str:
        text = f"{type(error).__name__}: {error}"
        for secret in sorted({*self._hidden, *map(unquote, self._hidden)} - {""}, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text.rstrip(".")


def _secret_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_options(value)
        elif isinstance(value, str) and re.search("password|secret|token|key", name.lower()):
            yield value
        elif isinstance(value, str):
            yield from re.findall(r"://[^:/@]*:(.*)@", value)
