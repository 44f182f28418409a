"""`graphpickle source`."""

import argparse
import sys

from graphpickle.cli import terminal
from graphpickle.cli.arguments import choose_graph
from graphpickle.cli.files import open_output, require_other_file
from graphpickle.cli.loading import graphs_in, payload_file
from graphpickle.tools.source.writer import to_source


def run(arguments: argparse.Namespace) -> int:
    output = "-" if arguments.output is None else arguments.output
    require_other_file(output, arguments.file)
    with payload_file(arguments.file, arguments) as file:
        root = file.load_for_text(meta=False, fake=arguments.fake)
    text = to_source(choose_graph(dict(graphs_in(root, subgraphs=True)), arguments.graph))
    if output == "-" and sys.stdout.isatty():
        for line in text.removesuffix("\n").split("\n"):
            terminal.say(line)
    else:
        with open_output(output) as out:
            out.write(text.encode())  # Python reads source as UTF-8 in any locale
    return 0
