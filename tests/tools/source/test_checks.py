"""The source of an exported program refuses the inputs that the program refuses."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from graphpickle import normalize, to_source
from tests.interop.running import instantiate


class Mean(nn.Module):
    def forward(self, math, more, scale):
        return (math.sum(0) / math.shape[0] + sum(more["rows"]).sum()) * scale


def arguments(fixed=2, rows=(4, 4), scale=3, **others):
    return torch.ones(fixed, 1), {"rows": [torch.ones(count) for count in rows], **others}, scale


@pytest.fixture(scope="module")
def program():
    rows = {0: Dim("rows", min=3, max=8)}
    return torch.export.export(Mean(), arguments(), dynamic_shapes=(None, {"rows": [rows, rows]}, None))


REFUSED = [
    {"fixed": 6},
    {"rows": (9, 9)},
    {"rows": (2, 2)},
    {"rows": (4, 1)},
    {"rows": (4, 4, 4)},
    {"scale": 2},
    {"a": 1},
]


@pytest.mark.parametrize("form", [lambda p: p, normalize, lambda p: p.module(check_guards=False)])
def test_input_checks(program, form):
    module = instantiate(to_source(form(program)), {})
    assert torch.equal(module(*arguments(rows=(8, 8))), Mean()(*arguments(rows=(8, 8))))
    for change in REFUSED:
        for callee in (module, program.module()):
            with pytest.raises((AssertionError, ValueError)):
                callee(*arguments(**change))


def test_checks_that_were_switched_off_stay_off(program):
    module = program.module(check_guards=False)
    module.validate_inputs = False
    assert "raise" not in to_source(module)
