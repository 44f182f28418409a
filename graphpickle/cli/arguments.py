"""The commands and their flags. Each command is run by the module of its name."""

import argparse
import ast
import dataclasses
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from graphpickle._version import __version__
from graphpickle.errors import UsageError
from graphpickle.options import TENSOR_MODES, Limits

FILE_FORMATS = ("gpk", "pt2", "safetensors", "ff")
IMAGE_FORMATS = ("svg", "png", "pdf", "dot")

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?")
_MOST_PATHS_SHOWN = 5

T = TypeVar("T")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, remedy=f"See `{self.prog} --help`.")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    summary = "Run programs with a warm start, look after their cache, and inspect, convert or compile saved FX graphs."
    parser = _Parser(prog="graphpickle", description=summary)
    parser.add_argument("--version", action="version", version=f"graphpickle {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for define in (_inspect, _verify, _diff, _source, _draw, _convert, _compile, _machine, _cache, _run):
        define(commands)
    own, program = _split_program(list(sys.argv[1:] if argv is None else argv))
    arguments = parser.parse_args(own)
    arguments.program = program
    arguments.limits = Limits(**dict(getattr(arguments, "limit", ())))
    return arguments


def device_targets(arguments: argparse.Namespace) -> list[str]:
    """The devices that `--device` moves things to."""
    device = arguments.device
    return list(device.values()) if isinstance(device, dict) else [] if device is None else [device]


def choose_graph(graphs: Mapping[str, T], path: str | None) -> T:
    """The graph that `--graph` names. Without that flag, the only graph that is not inside another."""
    if not graphs:
        raise UsageError(
            "the payload holds no graph that this can use", remedy="Run `graphpickle inspect` to see what it holds."
        )
    if path is None:
        first, *others = graphs
        if all(other.startswith(f"{first}.") for other in others):
            return graphs[first]
    for spelling in (path, f"root.{path}", f"root{path}") if path is not None else ():
        if spelling in graphs:
            return graphs[spelling]
    problem = "the payload holds several graphs" if path is None else f"the payload has no graph {path!r}"
    paths = ", ".join(list(graphs)[:_MOST_PATHS_SHOWN])
    more = ", or another that `graphpickle inspect` lists" if len(graphs) > _MOST_PATHS_SHOWN else ""
    raise UsageError(problem, remedy=f"Pass --graph with one of {paths}{more}.")


def _command(commands: Any, name: str, summary: str, details: str = "") -> argparse.ArgumentParser:
    return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}. {details}")


def _inspect(commands: Any) -> None:
    parser = _command(commands, "inspect", "show what a payload holds", "Needs no trust, and reads no weights.")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    _add_limit(parser)


def _verify(commands: Any) -> None:
    details = "Exits 0 if all are whole, 1 if one is damaged or no payload, and 2 if one cannot be checked."
    parser = _command(commands, "verify", "check every checksum and the structure", details)
    parser.add_argument("files", metavar="FILE", nargs="+")
    _add_limit(parser)


def _diff(commands: Any) -> None:
    details = "Exits 0 if they are the same, 1 if they differ, and 2 on an error."
    parser = _command(commands, "diff", "list how two payloads differ", details)
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    parser.add_argument("--no-meta", dest="meta", action="store_false", help="pass over node and module metadata")
    _add_loading(parser, fake_help="read no tensor data, and compare tensors by shape, dtype and device alone")


def _source(commands: Any) -> None:
    parser = _command(commands, "source", "print a graph as Python source that needs only torch")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("-o", "--output", metavar="OUT", help="write to this file")
    _add_graph(parser)
    _add_loading(parser, fake_help="read no tensor data; constants become an argument of the class")


def _draw(commands: Any) -> None:
    parser = _command(commands, "draw", "draw a graph, grouped by module", "Needs Graphviz, but no trust.")
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("-o", "--output", metavar="OUT", required=True, help="a .svg, .png, .pdf or .dot file")
    parser.add_argument("--to", type=_word, choices=IMAGE_FORMATS, help="the format, if the name of OUT does not say")
    parser.add_argument("--depth", type=_depth, metavar="N", help="fold modules nested this deep (default: what fits)")
    parser.add_argument("--all", action="store_true", help="also draw weights, sizes, checks and each repeated layer")
    _add_graph(parser)
    _add_limit(parser)


def _convert(commands: Any) -> None:
    details = "The files' endings choose the formats: .gpk, .pt2, .safetensors or, for OUT alone, .ff."
    parser = _command(commands, "convert", "change a payload's device, compression, weights or format", details)
    parser.add_argument("input", metavar="IN")
    parser.add_argument("output", metavar="OUT")
    parser.add_argument("--to", type=_word, choices=FILE_FORMATS, help="the format, if the name of OUT does not say")
    _add_sources(parser)
    tensors = parser.add_mutually_exclusive_group()
    tensors.add_argument("--tensors", type=_word, choices=TENSOR_MODES, help="which tensor data OUT holds")
    for flag, mode in (("--drop-weights", "external"), ("--fake", "fake")):
        tensors.add_argument(flag, dest="tensors", action="store_const", const=mode, help=f"--tensors {mode}")
    _add_compress(parser)
    parser.add_argument("--level", type=int, metavar="N", help="the zstd level of the graph frames (default: 3)")
    parser.add_argument("--inexact", action="store_true", help="for .ff: write the nearest line where none is exact")
    _add_loading(parser)


def _compile(commands: Any) -> None:
    details = "IN is a payload or a .pt2. Kernels that it has for other machines are kept."
    parser = _command(commands, "compile", "add kernels to an exported program", details)
    parser.add_argument("input", metavar="IN")
    parser.add_argument("output", metavar="OUT")
    option = "an option of Inductor, such as max_autotune=true; repeatable"
    parser.add_argument("--option", action="append", type=_option, default=[], metavar="NAME=VALUE", help=option)
    target = "build for the machine on which `graphpickle machine` printed this, instead of this one; repeatable"
    parser.add_argument("--target", action="append", default=[], metavar="FILE", help=target)
    parser.set_defaults(tensors=None)
    _add_sources(parser)
    _add_compress(parser)
    _add_loading(parser)


def _machine(commands: Any) -> None:
    _command(commands, "machine", "describe this machine as JSON", "`compile --target` builds for such a description.")


def _cache(commands: Any) -> None:
    actions = _command(commands, "cache", "list, check, measure, empty or pack a cache").add_subparsers(
        dest="action", required=True, metavar="ACTION"
    )
    for action, summary in (
        ("list", "list the entries, most recently used first"),
        ("check", "say whether the compiled entries of a cache or a pack fit this machine"),
        ("stats", "count the entries and their bytes"),
        ("prune", "remove expired and damaged entries"),
        ("clear", "remove every entry"),
        ("pack", "write every entry to one file"),
        ("unpack", "add the entries of a file that `pack` wrote"),
    ):
        parser = _command(actions, action, summary)
        if action in ("pack", "unpack"):
            parser.add_argument("file", metavar="OUT" if action == "pack" else "IN")
        if action == "unpack":
            signing = "sign the entries as this cache's own; they may then run code here"
            parser.add_argument("--trust", action="store_true", help=signing)
        location = "a folder or URL (default: $GRAPHPICKLE_CACHE, else the user's cache folder)"
        location = f"a pack, or {location}" if action == "check" else location
        parser.add_argument("location", metavar="LOCATION", nargs="?", help=location)
        parser.add_argument("--cache", metavar="LOCATION", help="the same as LOCATION")
        parser.add_argument("--local-only", action="store_true", help="for a URL: only the folder in front of it")
        if action in ("list", "stats"):
            parser.add_argument("--json", action="store_true", help="print JSON")
        if action == "prune":
            shrink = "then remove the least recently used, until the folder fits, such as 500MB or 2GiB"
            parser.add_argument("--max-bytes", type=_size, metavar="SIZE", help=shrink)


def _run(commands: Any) -> None:
    details = "Every torch.compile in the program and in its workers goes through the cache."
    parser = _command(commands, "run", "run a program with a warm start", details)
    parser.usage = "graphpickle run [FLAGS] (SCRIPT | -m MODULE | -c CODE | COMMAND) [ARGS ...]"
    location = "a folder or URL (default: $GRAPHPICKLE_CACHE, else the user's cache folder)"
    parser.add_argument("--cache", metavar="LOCATION", help=location)
    on_miss = "compile and store the result (default), run the call uncompiled, or fail with the reason"
    parser.add_argument("--on-miss", type=_word, choices=("build", "eager", "raise"), help=on_miss)
    parser.add_argument("--strict", action="store_true", help="--on-miss raise")
    parser.add_argument("--explain", action="store_true", help="print each miss and its reason as it happens")
    parser.add_argument("--report", metavar="FILE", help="keep the hits, misses and seconds saved in this JSON file")
    parser.add_argument("--verify", action="store_true", help="compare every hit with a fresh trace")


def _split_program(words: list[str]) -> tuple[list[str], list[str]]:
    """The command's own words, and the program that `run` is given. argparse would act on that one's `--` and flags."""
    end = 1
    while words[:1] == ["run"] and end < len(words):
        if words[end] == "--":
            return words[:end], words[end + 1 :]
        if not words[end].startswith("--") and words[end] != "-h":  # Other flags with one dash are Python's.
            return words[:end], words[end:]
        end += 2 if words[end] in ("--cache", "--on-miss", "--report") else 1
    return words, []


def _add_loading(parser: argparse.ArgumentParser, fake_help: str = "") -> None:
    trust = "let the payload import and run this dotted name or package; repeatable"
    parser.add_argument("--trust", action="extend", type=_names, default=[], metavar="NAME", help=trust)
    parser.add_argument("--native", action="store_true", help="let the payload run the compiled code that it holds")
    device = "move everything to a device such as cpu or cuda:1, or one kind to another, as in cuda=npu; repeatable"
    parser.add_argument("--device", action=_AddDevice, type=_word, metavar="DEVICE", help=device)
    plain = "turn input and output classes that are absent or untrusted into dicts and tuples"
    parser.add_argument("--plain-containers", action="store_true", help=plain)
    if fake_help:
        parser.add_argument("--fake", action="store_true", help=fake_help)
    _add_limit(parser)


def _add_sources(parser: argparse.ArgumentParser) -> None:
    summary = "take the weights from this safetensors file, index of shards, or model's folder"
    parser.add_argument("--weights", metavar="PATH", help=summary)
    ignore = "ignore these keys of the weights, such as 'head.*', even if tracing may have folded them; repeatable"
    parser.add_argument("--ignore-key", action="extend", type=_names, default=[], metavar="PATTERN", help=ignore)
    unchecked = "let a .pt2 run its own code, as torch.export.load does; --trust does not limit that"
    parser.add_argument("--trust-pt2", action="store_true", help=unchecked)


def _add_compress(parser: argparse.ArgumentParser) -> None:
    summary = "compress the weights (default), or store them raw, for mmap"
    parser.add_argument("--compress", action=argparse.BooleanOptionalAction, help=summary)


def _add_graph(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--graph", type=str.strip, metavar="PATH", help="which graph, as `inspect` names it")


def _add_limit(parser: argparse.ArgumentParser) -> None:
    summary = "change a limit on what a payload may ask for, such as max_nodes=20000000; repeatable"
    parser.add_argument("--limit", action="append", type=_limit, default=[], metavar="NAME=N", help=summary)


class _AddDevice(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        value: Any,
        option_string: str | None = None,
    ) -> None:
        source, is_pair, target = (part.strip() for part in value.partition("="))
        if namespace.device is not None and not (is_pair and isinstance(namespace.device, dict)):
            parser.error("--device takes one device, or several pairs such as cuda:0=npu:0")
        namespace.device = {**(namespace.device or {}), source: target} if is_pair else value


def _word(text: str) -> str:
    return text.strip().lower().removeprefix(".")


def _names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _option(text: str) -> tuple[str, object]:
    """A bare name is true. A value that is no Python literal is text."""
    name, is_pair, value = (part.strip() for part in text.partition("="))
    if not is_pair or value.lower() in ("true", "false"):
        return name, value.lower() != "false"
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _depth(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of zero or more")
    return int(text)


def _size(text: str) -> int:
    found = _SIZE.fullmatch(re.sub(r"(?<=\d)[,_](?=\d{3}(?!\d))", "", text.strip().lower()))
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 1000000, 500MB or 2GiB")
    number, prefix, is_binary = found.groups()
    return round(float(number) * (1024 if is_binary else 1000) ** (" kmgt".index(prefix or " ")))


def _limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    name, known = _word(name).replace("-", "_"), [field.name for field in dataclasses.fields(Limits)]
    if name not in known:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
    return name, _size(value)
