"""`graphpickle draw`."""

import argparse

from graphpickle.cli.arguments import IMAGE_FORMATS, choose_graph
from graphpickle.cli.files import open_input, open_output, output_format, require_other_file
from graphpickle.tools.drawing.picture import draw
from graphpickle.tools.summary.graphs import saved_graphs


def run(arguments: argparse.Namespace) -> int:
    image_format = output_format(arguments.output, arguments.to, IMAGE_FORMATS)
    require_other_file(arguments.output, arguments.file)
    with open_input(arguments.file) as file:
        graph = choose_graph(saved_graphs(file, arguments.limits), arguments.graph)
    picture = draw(graph, image_format, depth=arguments.depth, everything=arguments.all)
    with open_output(arguments.output) as out:
        out.write(picture)
    return 0
