"""Runs a command as if this machine had H100s."""

import argparse
import os

from tests.support.gpu import MAX_DEVICES, environment

parser = argparse.ArgumentParser(prog="python -m tests.support.gpu", description=__doc__)
parser.add_argument("--gpus", type=int, default=2, choices=range(1, MAX_DEVICES + 1))
parser.add_argument("--log", help="append each load, launch, timing, capture and replay to this file")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
os.execvpe(given.program, [given.program, *given.arguments], {**os.environ, **environment(given.gpus, given.log)})
