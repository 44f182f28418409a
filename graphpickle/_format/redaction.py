"""Keeping a URL's password and signed query, and control characters, out of messages, tracebacks and logs."""

import logging
import re
import traceback
from collections.abc import Iterable
from typing import NoReturn
from urllib.parse import quote, unquote

# One slash is enough, since pathlib drops the other. `file://` is a path, in which a "?" is part of a name.
_URL_START = re.compile(r"\s*\b(?!file:)(?:[a-z][\w+.-]*::)*[a-z][\w+.-]+:/", re.IGNORECASE)
_URL_IN_TEXT = re.compile(r"[A-Za-z][\w+.-]{1,30}:/\S*[^\s'\"),.:;]")
# The first form is a password with a slash that was not escaped. Digits before a slash are a port.
_USER = re.compile(r"(?<=\w:/)/?((?:[^/:@\[]*:(?!\d*/|:)(?:(?!::\w+://).)*|[^/]*)@)", re.DOTALL)
_QUERY = re.compile(r"\?.*", re.DOTALL)
_SHORTEST_SECRET = 4  # anything shorter would also match ordinary words of a message


def without_secrets(location: str) -> str:
    """A path as it is, or a URL less its user, password and query."""
    if not _URL_START.match(location):
        return location
    # Each part may hold the other's delimiter, so both are found before either is removed.
    hidden = {index for start, end in _secret_spans(location) for index in range(start, end)}
    return "".join(character for index, character in enumerate(location) if index not in hidden)


def _secret_spans(url: str) -> list[tuple[int, int]]:
    return [*(found.span(1) for found in _USER.finditer(url)), *(found.span() for found in _QUERY.finditer(url))]


def hide_secrets(text: str, locations: Iterable[str] = ()) -> str:
    """The text less the secrets of each URL in it. Those of `locations` also go where they stand without the URL."""
    for location in locations:
        if (start := _URL_START.search(location)) is None:
            continue
        url = location[start.start() :].strip()
        for spelling in (url, repr(url)[1:-1]):
            text = text.replace(spelling, without_secrets(url))
        for secret in _spellings(url):
            text = re.sub(re.escape(secret), "***", text, flags=re.IGNORECASE)
    return _URL_IN_TEXT.sub(lambda found: without_secrets(found[0]), text)


def _spellings(url: str) -> list[str]:
    """The ways in which a client may quote a secret of the URL, longest first."""
    secrets = []
    for start, end in _secret_spans(url):
        part = url[start:end]
        if part.startswith("?"):
            secrets.append(part[1:])
        else:
            user, _, password = part[:-1].partition(":")
            secrets.append(password or user)  # a token may stand alone
    forms = {form for secret in secrets for form in (secret, unquote(secret), quote(secret), repr(secret)[1:-1])}
    return sorted((form for form in forms if len(form) >= _SHORTEST_SECRET), key=len, reverse=True)


def printable(text: str) -> str:
    """Control characters, line breaks and marks that reorder text become escapes, which a terminal merely shows."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def raise_unchained(error: BaseException) -> NoReturn:
    """Like `raise error from None`, which only hides the handled exception and leaves it in `__context__`."""
    try:
        raise error from None
    finally:
        error.__context__ = None


def hide_secrets_in_logs(*packages: str) -> None:
    """For packages that log each URL which they are given. Calling it again changes nothing."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in packages:
            logging.getLogger(name).addFilter(_clean_record)


def _clean_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = hide_secrets(record.getMessage()), None
    if record.exc_info:
        record.exc_text = hide_secrets("".join(traceback.format_exception(*record.exc_info)))
        record.exc_info = None
    return True
