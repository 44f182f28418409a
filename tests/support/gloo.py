"""Ending a process that has used gloo."""

import atexit
import os
import sys

from torch import distributed


def exit_rank():
    """Exit with status 0 after the exit handlers, but before Python's teardown.

    gloo's threads outlive `destroy_process_group` while a mesh or a graph holds the group. One that frees a tensor
    during the teardown aborts the process, with torch alone too (pytorch/pytorch#190489).
    """
    distributed.destroy_process_group()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
