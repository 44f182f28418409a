"""No text from a payload becomes code. Each hostile text would raise ZeroDivisionError if it ran."""

import ast
import copy
import operator

import pytest
import torch
from torch import fx, nn
from torch.export import Dim

import graphpickle as gp
from tests.inputs.hard_graphs import CASES, Holder
from tests.support.payloads import with_entry_replaced, with_tables_changed, with_text_replaced
from tests.support.round_trips import holding, returning, round_trip

NOT_NAMES = [
    "a=1/0",
    "a\n",
    "a\n    1/0",
    'a"), (1/0), ("',
    "a') or 1/0 or ('",
    "lambda",
    "",
    "\uff45val",
    "a\\",
    "a\0",
]


def marked():
    """A graph in which each field that reaches the source has a text of its own."""
    graph = fx.Graph()
    x = graph.create_node("placeholder", "parameter", name="x", type_expr="Annotation")
    weight = graph.create_node("get_attr", "held", name="fetched")
    called = graph.create_node("call_module", "child", (x,), name="node_name")
    graph.output(graph.call_method("add", (called,), {"other": weight}))
    graph.find_nodes(op="call_method")[0].name = "sum_"
    return fx.GraphModule({"held": torch.ones(1), "child": nn.ReLU()}, graph)


@pytest.mark.parametrize("hostile", NOT_NAMES, ids=ascii)
@pytest.mark.parametrize("field", ["parameter", "node_name", "other", "add"])
def test_names_are_identifiers(field, hostile):
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(marked()), field, hostile))


@pytest.mark.parametrize(
    "hostile",
    [
        'a"), (1/0), ("',
        "a\n",
        "a\\",
        "",
        "a..b",
        "__class__",
        "__\uff43lass__",
        "class",
        "forward",
        "_graph",
        "_modules",
        "to_folder",
    ],
    ids=ascii,
)
@pytest.mark.parametrize("field", ["held", "child"])
def test_paths_lead_only_to_what_the_module_declares(field, hostile):
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(marked()), field, hostile))


def test_a_path_to_nothing_is_refused():
    def retarget(tables):
        tables.calls[:] = [
            call._replace(target="child.weight") if call.target == "held" else call for call in tables.calls
        ]

    with pytest.raises(gp.InvalidPayloadError, match="declares no"):
        gp.loads(with_tables_changed(gp.dumps(marked()), retarget))


@pytest.mark.parametrize(("field", "hostile"), [("node_name", "x"), ("node_name", "self"), ("Annotation", "(1/0)")])
def test_repeated_names_the_name_self_and_annotations(field, hostile):
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(marked()), field, hostile))


@pytest.mark.parametrize(
    ("name", "constant"),
    [
        ("torch", 1),
        ("pytree", 1),
        ("device", torch.device("cpu")),
        ("inf", -torch.inf),
        ("nan", torch.nan),
        ("slice", slice(1)),
    ],
)
def test_a_parameter_may_not_hide_a_name_that_the_code_uses(name, constant):
    graph = fx.Graph()
    graph.output((graph.create_node("placeholder", "parameter", name="x"), constant))
    with pytest.raises(gp.InvalidPayloadError, match="hides"):
        gp.loads(with_text_replaced(gp.dumps(graph), "parameter", name))


@pytest.mark.parametrize("text", [*NOT_NAMES, '"""', "\r1/0", "{1/0}"], ids=ascii)
def test_string_constants_stay_constants(text):
    assert round_trip(returning([text, {text: (text,)}]))() == [text, {text: (text,)}]


def test_arguments_are_of_a_closed_set_of_types():
    graph = fx.Graph()
    graph.call_function(operator.add, (1.5,))
    payload = gp.dumps((nn.ReLU(), graph))
    with pytest.raises(gp.InvalidPayloadError, match=r"cannot write a .* into code"):
        gp.loads(with_entry_replaced(payload, ("const", 1.5), ("weak_reference", 1)))


@pytest.mark.parametrize("hostile", ["a=1/0", "a):\n    1/0\ndef f(b", "pytree"], ids=ascii)
def test_the_argument_names_of_flattening_code(hostile):
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(CASES["pytree_codegen"]()[0]), "batch", hostile))


class Keyed(nn.Module):
    def forward(self, batch, *, mode):
        x = batch["key"]
        return (x.view(-1, 2) if x.shape[0] % 2 == 0 else x) * self.weight


@pytest.fixture(scope="module")
def program():
    model = Keyed()
    model.weight = nn.Parameter(torch.ones(1))
    return torch.export.export(
        model, ({"key": torch.ones(4)},), {"mode": "fast"}, dynamic_shapes=({"key": {0: Dim.AUTO}}, None)
    )


@pytest.mark.parametrize("hostile", ["' + str(1/0) + '", '" + str(1/0) + "', "a\n1/0"], ids=ascii)
@pytest.mark.parametrize("field", ["batch", "mode", "fast", "key"])
def test_the_texts_that_module_pastes_into_code(program, field, hostile):
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(program), field, hostile))


@pytest.mark.parametrize(
    "hostile",
    [
        "__import__('os')",
        "torch.load('a')",
        "L['x'].numpy()",
        "L['x'].__class__",
        "(lambda: 1)()",
        '"',
        "1 # c",
        "[a for a in L]",
    ],
)
def test_guards_are_arithmetic_on_inputs(program, hostile):
    (guard, *_) = program._guards_code
    with pytest.raises(gp.InvalidPayloadError, match="guard"):
        gp.loads(with_text_replaced(gp.dumps(program), guard, hostile))
    payload = gp.dumps(CASES["dataclass_output"]()[0])
    with pytest.raises(gp.InvalidPayloadError, match="guard"):
        gp.loads(with_text_replaced(payload, "args[0].size()[0] == 4", hostile))


def test_keyword_keys_and_defaults_in_flattening_code(program):
    with pytest.raises(gp.InvalidPayloadError):
        gp.loads(with_text_replaced(gp.dumps(program.module()), "mode", "': 1/0, '"))
    gm, _ = CASES["pytree_codegen"]()
    next(iter(gm.graph.nodes)).args = ("plain",)
    with pytest.raises(gp.InvalidPayloadError, match="default"):
        gp.loads(with_text_replaced(gp.dumps(gm), "plain", ":"))


def test_symbols_are_names_and_expressions_are_trees():
    payload = gp.dumps(CASES["unbacked_item"]()[0])
    for old, new in (("u0", "1/0"), ("GreaterThan", "sympify")):
        with pytest.raises(gp.InvalidPayloadError):
            gp.loads(with_text_replaced(payload, old, new))


@pytest.mark.parametrize(
    "name", ["forward", "_call_impl", "_compiled_call_impl", "__call__", "__class__", "_code", "_forward_hooks"]
)
def test_module_state_cannot_replace_what_torch_calls(name):
    with pytest.raises(gp.InvalidPayloadError, match="reserved"):
        gp.loads(with_text_replaced(gp.dumps(holding(marker=torch.relu)), "marker", name))


HOSTILE_METADATA = [
    {"note": '"""; 1/0; """'},
    {'"""; 1/0; """': 1},
    {"note": [b'"""; 1/0; """']},
    {"stack_trace": 'File "a.py", line 1, in f\n    x\r    1/0'},
    {"ac_graph_id": "1\n    1/0"},
]


@pytest.mark.filterwarnings("ignore::graphpickle.MetadataWarning")
@pytest.mark.parametrize("meta", HOSTILE_METADATA, ids=ascii)
@pytest.mark.parametrize("switched_on", ["before the load", "after the load"])
def test_metadata_stays_in_its_comments_and_strings(meta, switched_on, monkeypatch):
    gm = fx.symbolic_trace(Holder(lambda m, x: x + 1))
    for node in gm.graph.nodes:
        node.meta.update(meta)
    payload = gp.dumps(gm)
    monkeypatch.setenv("FX_GRAPH_SHOW_META", "1" if switched_on == "before the load" else "0")
    loaded = gp.loads(payload)
    monkeypatch.setenv("FX_GRAPH_SHOW_META", "1")
    assert loaded(1) == copy.deepcopy(loaded)(1) == 2
    for source in (loaded.print_readable(print_output=False), gp.to_source(loaded)):
        assert not any(isinstance(node, ast.Div) for node in ast.walk(ast.parse(source)))
