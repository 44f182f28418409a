"""to_source and normalize over torch's own collections of programs and layers."""

import copy

import pytest
import torch
import torch.utils._pytree as pytree

from graphpickle import normalize, to_source
from tests.interop.running import instantiate
from tests.tools.source.test_state import calling

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]


def assert_all_agree(gm, args, kwargs):
    modules = [instantiate(to_source(gm), gm.state_dict()), normalize(gm), gm]
    results = []
    for module in modules:
        inputs, named = copy.deepcopy((args, kwargs))
        torch.manual_seed(0)
        results.append([x for x in pytree.tree_leaves(module(*inputs, **named)) if not isinstance(x, str)])
    for result in results[:-1]:
        torch.testing.assert_close(result, results[-1], rtol=0, atol=0, equal_nan=True)


def failures(cases):
    found = {}
    for name, *arguments in cases:
        try:
            assert_all_agree(*arguments)
        except Exception as error:
            found[name] = repr(error)[:300]
    return found


def exported_examples():
    from torch._export.db.case import SupportLevel
    from torch._export.db.examples import filter_examples_by_support_level

    for name, case in filter_examples_by_support_level(SupportLevel.SUPPORTED).items():
        arguments = copy.deepcopy((case.example_args, case.example_kwargs))
        program = torch.export.export(case.model, *arguments, dynamic_shapes=case.dynamic_shapes, strict=True)
        yield name, program.module(), case.example_args, case.example_kwargs


def layers():
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
        for index, sample in enumerate(info.module_inputs_func(info, **options)):
            if sample.forward_input is not None:
                layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).float()
                args = sample.forward_input.args
                if not sample.forward_input.kwargs:
                    yield f"{info.name}[{index}]", calling(layer, len(args)), args, {}


def test_every_example_of_export():
    cases = list(exported_examples())
    assert len(cases) > 25
    assert failures(cases) == {}


def test_every_layer_of_torch():
    cases = list(layers())
    assert len(cases) > 500
    assert failures(cases) == {}
