"""Cold, unchanged and changed runs of the written programs, in fresh processes, do what eager execution does."""

import sys

import pytest
import torch

from graphpickle._compiler import support
from tests.cache.restarts.cases import in_batches, written_cases
from tests.cache.restarts.running import judge

pytestmark = pytest.mark.slow

WRITTEN = {case.name: case for case in written_cases()}
RIGHT_WITHOUT_A_HIT = [
    # A path's parts are worked out on first use, which changes it.
    (sys.version_info >= (3, 12), {"objects/path/export"}),
    # So are annotations, and `copy` keeps a set of classes.
    (
        sys.version_info >= (3, 14),
        {
            "objects/annotation of a class/compile",
            "objects/copy of a configuration/compile",
            "objects/path/compile",
        },
    ),
    # Older Dynamo makes no graph of the first, and breaks the second into frames that each warn.
    (
        not support.is_at_least("2.14"),
        {"absence/global behind NameError/compile", "processes/generator as an argument/compile"},
    ),
    # Plain torch 2.11 fails on some of these, and traces the others in ways that miss or are not stored.
    (
        not support.is_at_least("2.13"),
        {
            "folded/constant result from its argument/compile",
            "folded/expandvars/compile",
            "live/generator/export",
            "objects/order of the members of a class/compile",
            "registrations/checkpoint list/compile",
            "registrations/checkpoint policy/break",
            "registrations/checkpoint policy/compile",
            "running/sizes that vary/break",
        },
    ),
]


@pytest.fixture(scope="module")
def verdicts(request, tmp_path_factory):
    """Of the programs that were selected, as with `-k`."""
    selected = [item.callspec.params["name"] for item in request.session.items if item.module is request.module]
    found = judge(in_batches([WRITTEN[name] for name in selected]), tmp_path_factory.mktemp("written"))
    return {verdict.case.name: verdict for verdict in found}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_written_program(name, verdicts):
    if name.startswith("objects/scripted function") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if any(name in names for applies, names in RIGHT_WITHOUT_A_HIT if applies):
        assert verdicts[name].wrong == []
    else:
        assert verdicts[name].faults() == []
