"""A summary as titled tables, and such tables as plain text."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from rich.filesize import decimal as size_text

from graphpickle._format.redaction import printable
from graphpickle.tools.summary.graphs import INPUT

if TYPE_CHECKING:
    from graphpickle.tools.summary.inspection import GraphSummary, Summary, Value

_MOST_GRAPHS = 8
_MOST_VALUES = 16
_MOST_OPERATORS = 40


class Section(NamedTuple):
    """A table. A heading that starts with ">" aligns its column to the right."""

    title: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    note: str = ""


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def plain_text(tables: Iterable[Section]) -> str:
    return "\n\n".join("\n".join(_lines(section)) for section in tables)


def _lines(section: Section) -> Iterator[str]:
    headings = tuple(heading.lstrip(">") for heading in section.headings)
    rows = [tuple(map(printable, row)) for row in ([headings] if any(headings) else []) + list(section.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield printable(section.title)
    for row in rows if section.rows else ():
        cells = zip(row, widths, section.headings, strict=True)
        aligned = [cell.rjust(width) if heading[:1] == ">" else cell.ljust(width) for cell, width, heading in cells]
        yield f"  {'  '.join(aligned)}".rstrip()
    if section.note:
        yield f"  {printable(section.note)}"


def sections(summary: "Summary") -> list[Section]:
    hidden_graphs = len(summary.graphs) - _MOST_GRAPHS
    hidden_operators = len(summary.operators) - _MOST_OPERATORS
    tables = [
        Section("Payload", ("", ""), list(_facts(summary))),
        *map(_graph_section, summary.graphs[:_MOST_GRAPHS]),
        Section(
            f"Other graphs: {hidden_graphs:,}",
            ("path", ">nodes"),
            [(graph.path, f"{graph.nodes:,}") for graph in summary.graphs[_MOST_GRAPHS:][:_MOST_OPERATORS]],
            _more(hidden_graphs - _MOST_OPERATORS, "graph"),
        ),
        Section(
            "Symbols",
            ("name", ">from", ">to"),
            [(name, *ends) for name, ends in summary.symbols.items()][:_MOST_VALUES],
            _more(len(summary.symbols) - _MOST_VALUES, "symbol"),
        ),
        Section(
            "Operators",
            (">count", "name"),
            [(f"{count:,}", name) for name, count in summary.operators.items()][:_MOST_OPERATORS],
            _more(hidden_operators, "operator"),
        ),
        Section(
            "Weights",
            ("dtype", "device", "data", ">tensors", ">size"),
            [(w.dtype, w.device, w.data, f"{w.tensors:,}", size_text(w.bytes)) for w in summary.weights],
        ),
        *(
            Section("Compiled code, which runs only with native=True", ("", ""), list(code.items())[:_MOST_VALUES])
            for code in list({tuple(code.items()): code for code in summary.compiled_code}.values())[:_MOST_VALUES]
        ),
        Section(
            "Frames",
            ("name", ">stored", ">unpacked"),
            [(frame.name, size_text(frame.stored_bytes), size_text(frame.bytes)) for frame in summary.frames],
        ),
        Section("Names that need trust", ("",), [(name,) for name in summary.untrusted_names]),
        Section("Custom operators", ("",), [(name,) for name in summary.custom_operators]),
        Section(
            "Private torch names",
            ("", ""),
            [
                (name, "no public form" if name in summary.unstable_names else "has a public form")
                for name in summary.private_names
            ],
        ),
    ]
    return [table for table in tables if table.rows or table.note]


def _facts(summary: "Summary") -> Iterator[tuple[str, str]]:
    yield "holds", summary.root
    yield "size", size_text(summary.bytes)
    yield "format", f"version {summary.format_version}"
    yield "written by", f"graphpickle {summary.graphpickle_version}, torch {summary.torch_version}"
    yield "needs trust", f"for {counted(len(summary.untrusted_names), 'name')}" if summary.untrusted_names else "no"


def _graph_section(graph: "GraphSummary") -> Section:
    inputs = [value for value in graph.inputs if value.role == INPUT]
    roles = collections.Counter(value.role for value in graph.inputs if value.role != INPUT)
    lifted = ", ".join(counted(count, role) for role, count in roles.items())
    notes = [
        _more(len(inputs) - _MOST_VALUES, "input"),
        _more(len(graph.outputs) - _MOST_VALUES, "output"),
        f"Also passed as inputs: {lifted}." if lifted else "",
    ]
    return Section(
        f"Graph {graph.path}: {counted(graph.nodes, 'node')}",
        ("", "", "", ""),
        [_value_row(value) for value in (*inputs[:_MOST_VALUES], *graph.outputs[:_MOST_VALUES])],
        " ".join(filter(None, notes)),
    )


def _value_row(value: "Value") -> tuple[str, ...]:
    return value.role, value.name or "(constant)", value.type or "shape not recorded", value.device or ""


def _more(count: int, noun: str) -> str:
    return f"And {counted(count, f'more {noun}')}." if count > 0 else ""
