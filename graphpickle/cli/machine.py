"""`graphpickle machine`."""

import argparse
import json

from graphpickle.compiled.host import describe_host


def run(arguments: argparse.Namespace) -> int:
    print(json.dumps(describe_host(), indent=2))
    return 0
