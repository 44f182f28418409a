"""The rules for text that FX prints, unquoted or unescaped, into the source that it executes."""

import keyword
import re
import unicodedata

KEYWORDS = frozenset(keyword.kwlist) | {"__debug__"}

_ORDINARY_PATH = re.compile(r"\w+(\.\w+)*", re.ASCII)
_ANNOTATION = re.compile(r"[\w.\[\], |]+", re.ASCII)


def is_identifier(text: object) -> bool:
    # Python reads identifiers in NFKC form, in which a lookalike becomes another name.
    return (
        type(text) is str
        and text.isidentifier()
        and text not in KEYWORDS
        and (text.isascii() or unicodedata.is_normalized("NFKC", text))
    )


def is_dunder(text: str) -> bool:
    return text.startswith("__") and text.endswith("__")


def is_quotable(text: object, quotes: str = "'\"") -> bool:
    """Whether the text means the same after it is put between these quotes without escaping."""
    return type(text) is str and text.isprintable() and not any(mark in text for mark in quotes + "\\")


def is_attribute_path(text: object) -> bool:
    """A dotted path to a child or tensor. FX writes `.name` for an identifier, and `getattr(_, "name")` otherwise."""
    if type(text) is str and _ORDINARY_PATH.fullmatch(text) and "__" not in text:
        return KEYWORDS.isdisjoint(text.split("."))
    return type(text) is str and all(
        is_identifier(part) and not is_dunder(part) if part.isidentifier() else part and is_quotable(part, '"')
        for part in text.split(".")
    )


def is_class_name(text: str) -> bool:
    """Whether the text can neither end nor hide the rest of the line `class <text>(torch.nn.Module):`."""
    return text.isprintable() and ":" not in text and "#" not in text


def is_dotted_name(text: object) -> bool:
    return type(text) is str and all(map(is_identifier, text.split(".")))


def is_annotation(text: object) -> bool:
    """A postponed annotation. typing.get_type_hints evaluates it, so it may hold names and subscripts, and no call."""
    return type(text) is str and _ANNOTATION.fullmatch(text) is not None and "__" not in text
