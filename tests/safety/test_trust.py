"""What a payload may name, with and without `trusted=`."""

import importlib
import operator
import os
import sys
from typing import NamedTuple

import pytest
import torch
from torch import fx, nn

import graphpickle as gp
from tests.inputs import hard_graphs
from tests.support.payloads import with_entry_replaced, with_text_replaced
from tests.support.processes import run_python
from tests.support.round_trips import holding, round_trip


def calling(target, *args, op="call_function"):
    graph = fx.Graph()
    x = graph.placeholder("x")
    graph.output(graph.create_node(op, target, (x, *args), name="result"))
    return graph


def naming(*entry):
    return with_entry_replaced(gp.dumps(calling(torch.relu)), ("name", "torch", "relu"), entry)


def assert_needs_trust(payload, name):
    assert gp.untrusted_names(payload) == [name]
    with pytest.raises(gp.UntrustedError) as raised:
        gp.loads(payload)
    assert f"trusted={[name]!r}" in str(raised.value)


@pytest.mark.parametrize(
    "name",
    """os:system torch:os.system torch:sys.exit torch:importlib.import_module torch:ctypes.CDLL torch:load torch:save
    torch:from_file torch.hub:load torch.jit:script torch.package:PackageImporter torch.library:Library torch:compile
    torch:Tensor.numpy torch:Tensor.apply_ torch:Tensor.type torch.nn.functional:importlib.reload torch.nn:DataParallel
    builtins:eval builtins:exec builtins:open builtins:type builtins:vars builtins:setattr builtins:__import__
    operator:attrgetter operator:methodcaller operator:call collections:namedtuple functools:partial""".split(),
)
def test_nothing_is_allowed_by_prefix(name):
    assert_needs_trust(naming("name", *name.split(":")), name.replace(":", "."))


@pytest.mark.parametrize(
    "name",
    """aten.save aten.save.default aten.from_file.default debugprims.load_tensor.default prim.PythonOp
    higher_order.inductor_compiled_code higher_order.inline_asm_elementwise""".split(),
)
def test_operators_that_reach_files_or_run_text(name):
    assert_needs_trust(naming("operator", name), f"torch.ops.{name}")


@pytest.mark.parametrize(
    "name", ["load_library", "load_library.__call__", "aten.add.op", "aten.__class__", "nowhere.nothing"]
)
def test_what_is_no_operator_is_not_found(name):
    with pytest.raises(gp.MissingNameError, match=r"saved with torch \d.* this is torch \d"):
        gp.loads(naming("operator", name))


@pytest.mark.parametrize(
    "method", "apply_ map_ register_hook numpy untyped_storage storage __class__ __reduce_ex__ __call__ format".split()
)
def test_methods_and_attributes_come_from_a_table(method):
    for graph in (calling(method, op="call_method"), calling(getattr, method)):
        assert_needs_trust(gp.dumps(graph), f"*.{method}")
        round_trip(graph, trusted=[f"*.{method}"])


def test_type_takes_only_the_names_of_tensor_types():
    assert_needs_trust(gp.dumps(calling("type", "os.system", op="call_method")), "*.type")
    round_trip(calling("type", "torch.FloatTensor", op="call_method"))


def test_getattr_takes_only_a_literal_and_is_never_a_value():
    graph = calling(getattr, "shape")
    x, node, _ = graph.nodes
    node.args = (x, x)
    assert_needs_trust(gp.dumps(graph), "builtins.getattr")
    assert_needs_trust(gp.dumps(holding(activation=getattr)), "builtins.getattr")


class Batch(NamedTuple):
    ids: torch.Tensor
    extras: dict


def test_ordinary_members_of_other_receivers_need_no_trust():
    def fn(batch):
        ids = batch.ids
        return ids.size().numel(), ids.shape.index(2), ids.tolist().count(1), batch.extras.get("a"), ids.max(0).indices

    gm, batch = fx.symbolic_trace(fn), Batch(torch.ones(2), {"a": 1})
    assert round_trip(gm)(batch) == gm(batch)


def test_fields_are_not_read_from_what_the_payload_itself_supplies():
    graph = fx.Graph()
    graph.call_function(getattr, (graph.get_attr("child"), "anything"))
    assert_needs_trust(gp.dumps(graph), "*.anything")


@pytest.mark.parametrize(
    "trusted",
    [
        [hard_graphs.flip_if_wide], hard_graphs.flip_if_wide, [hard_graphs], "tests", (" tests.inputs ",), {"tests.*"},
        ["tests.inputs.hard_graphs.flip_if_wide"],
    ],
)  # fmt: skip
def test_ways_to_give_trust(trusted):
    round_trip(calling(hard_graphs.flip_if_wide), trusted=trusted)


@pytest.mark.parametrize("trusted", [["test"], ["tests.inputs.hard"], ["Tests"], [hard_graphs.shift_input]])
def test_near_misses_give_none(trusted):
    with pytest.raises(gp.UntrustedError):
        gp.loads(gp.dumps(calling(hard_graphs.flip_if_wide)), trusted=trusted)


@pytest.mark.parametrize("trusted", [True, "*", [""], ["a, b"], [3]])
def test_there_is_no_way_to_trust_everything(trusted):
    with pytest.raises(gp.UsageError, match="trusted="):
        gp.loads(gp.dumps(1), trusted=trusted)


@pytest.mark.parametrize("path", ["make_fx", "functools.reduce", "Gate.__init__.__globals__", "Gate.to_empty"])
def test_a_package_covers_what_it_defines_and_not_what_it_imports(path):
    with pytest.raises((gp.UntrustedError, gp.MissingNameError)):
        gp.loads(naming("name", "tests.inputs.hard_graphs", path), trusted=["tests"])


def test_the_error_lists_every_name():
    payload = gp.dumps(
        (calling(os.getcwd), calling(hard_graphs.flip_if_wide), hard_graphs.Gate(), nn.ReLU(), operator.add)
    )
    names = gp.untrusted_names(payload)
    assert names == [f"{os.name}.getcwd", "tests.inputs.hard_graphs.Gate", "tests.inputs.hard_graphs.flip_if_wide"]
    with pytest.raises(gp.UntrustedError) as raised:
        gp.loads(payload, trusted=names[:1])
    assert raised.value.names == names[1:]
    gp.loads(payload, trusted=names)


def test_every_listed_name_is_the_one_that_the_writer_uses():
    from graphpickle._targets.names import look_up, name_of
    from graphpickle._targets.table import builtin_names, is_listed

    checked = 0
    for dotted, section in builtin_names().items():
        module, _, path = dotted.rpartition(".")
        if section in ("functions", "layers") and module in sys.modules:
            found = look_up(importlib.import_module(module), path)
            if found is not None:
                assert is_listed(name_of(found)), dotted
                checked += 1
    assert checked > 1500


@pytest.mark.slow
def test_loading_opens_no_file_starts_no_process_and_imports_nothing_named(tmp_path):
    (tmp_path / "bait.py").write_text("open('imported', 'w')\ndef relu(x): return x\n")
    in_metadata = holding()
    in_metadata.meta.update(origin=hard_graphs.Gate, value=hard_graphs.Bounds(1, 2))
    payloads = {
        "refused function": naming("name", "bait", "relu"),
        "refused operator": naming("operator", "bait.relu"),
        "refused module": with_text_replaced(gp.dumps(hard_graphs.Gate()), "tests.inputs.hard_graphs", "bait"),
        "refused tree": with_text_replaced(
            gp.dumps(hard_graphs.CASES["dataclass_output"]()[0]), "tests.inputs.hard_graphs", "bait"
        ),
        "loads metadata": with_text_replaced(gp.dumps(in_metadata), "tests.inputs.hard_graphs", "bait"),
        "loads program": gp.dumps(torch.export.export(nn.Linear(2, 2), (torch.ones(2),))),
        **{
            f"loads {name}": gp.dumps(hard_graphs.CASES[name]())
            for name in ("unbacked_item", "quantized_modules", "cond_branches")
        },
    }
    for name, payload in payloads.items():
        (tmp_path / f"{name}.gpk").write_bytes(payload)
    run_python(
        """
        import pathlib, sys, warnings
        import torch, torch._dynamo, graphpickle as gp

        warnings.simplefilter("ignore")
        # Our own, torch's and sympy's lazy imports happen here.
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        gp.loads(gp.dumps(torch.export.export(torch.nn.Flatten(), (torch.ones(2, 2),), dynamic_shapes=shapes)))
        paths, events = sorted(map(str, pathlib.Path().glob("*.gpk"))), []
        watched = ("open", "import", "subprocess.", "os.", "socket.", "pickle.", "ctypes.dlopen")
        sys.addaudithook(lambda event, args: event.startswith(watched) and events.append((event, str(args[0]))))
        for path in paths:
            del events[:]
            try:
                gp.load(path)
                outcome = "loads"
            except (gp.UntrustedError, gp.MissingNameError):
                outcome = "refused"
            assert path.startswith(outcome), path
            assert events == [("open", path)], (path, events)
        assert len(paths) == 9 and "bait" not in sys.modules
        """,
        cwd=tmp_path,
    )
    assert not (tmp_path / "imported").exists()
