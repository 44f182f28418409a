"""The file in which the processes of `graphpickle run` add up their counts."""

import json

from tests.support.processes import run_python

START = """
import os, resource, sys, threading
from graphpickle.cli.run.startup.graphpickle_counts import Counts, Totals, share

def launch():
    return Counts(share(os.open(sys.argv[1], os.O_RDWR | os.O_CREAT), sys.argv[1]))

def in_child(work):
    if os.fork() == 0:
        work()
        os._exit(0)

counts = launch()
"""


def totals_after(source, tmp_path):
    run_python(START + source, tmp_path / "report.json", cwd=tmp_path)
    return tuple(json.loads((tmp_path / "report.json").read_text()).values())


def test_processes_and_threads_lose_no_count(tmp_path):
    source = """
def add():
    for _ in range(200):
        counts.add(Totals(1, 2, 0.25))

def work():
    thread = threading.Thread(target=add)
    thread.start(), add(), thread.join()

in_child(work), in_child(work), work(), os.wait(), os.wait()
"""
    assert totals_after(source, tmp_path) == (1200, 2400, 300)


def test_launchers_that_run_together_add_up_and_a_later_one_starts_at_zero(tmp_path):
    source = "counts.add(Totals(1)), in_child(lambda: launch().add(Totals(2))), os.wait()"
    assert totals_after(source, tmp_path) == totals_after(source, tmp_path) == (3, 0, 0)


def test_a_file_that_takes_over_the_descriptor_is_left_alone(tmp_path):
    source = """
other = os.open("data", os.O_RDWR | os.O_CREAT)
for number in range(100, 110):
    os.dup2(other, number)
counts.add(Totals(1))
"""
    assert totals_after(source, tmp_path) == (1, 0, 0) and (tmp_path / "data").read_text() == ""


def test_a_count_that_could_not_be_written_is_added_later_and_once(tmp_path):
    source = """
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
assert counts.add(Totals(1)) == Totals(1)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
in_child(lambda: counts.add(Totals(0, 1))), os.wait(), counts.add(Totals())
"""
    assert totals_after(source, tmp_path) == (1, 1, 0)
