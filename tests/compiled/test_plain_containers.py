"""Loading a program where its input and output classes are absent or not trusted."""

import json
import sys

import pytest
import torch
from torch.export import Dim, export
from torch.utils import _pytree as pytree

import graphpickle
from graphpickle import MissingNameError, UntrustedError
from graphpickle.cli.main import main
from tests.compiled import models
from tests.compiled.models import Batch, Pair, Scores, counting_program, program_of
from tests.support.processes import run_python


class Sequence:
    """Only its own functions can take it apart."""

    def __init__(self, items):
        self.items = list(items)


pytree.register_pytree_node(
    Sequence,
    lambda value: (value.items, None),
    lambda items, _: Sequence(items),
    flatten_with_keys_fn=lambda value: ([(pytree.SequenceKey(i), item) for i, item in enumerate(value.items)], None),
)


@pytest.fixture
def forget(monkeypatch):
    """From this call on, the process is one that has never heard of the classes."""

    def forget():
        for cls in (Scores, Batch, Sequence):
            monkeypatch.delitem(pytree.SUPPORTED_NODES, cls)
            monkeypatch.delitem(pytree.SUPPORTED_SERIALIZED_TYPES, cls)
        monkeypatch.delitem(pytree.SUPPORTED_SERIALIZED_TYPES, Pair, raising=False)
        monkeypatch.setitem(sys.modules, models.__name__, None)

    return forget


def test_the_errors_offer_the_option(forget, tmp_path, capsys):
    graphpickle.dump(counting_program(), path := tmp_path / "model.gpk")
    forget()
    with pytest.raises(UntrustedError, match="plain_containers=True"):
        graphpickle.load(path)
    with pytest.raises(MissingNameError, match="plain_containers=True"):
        graphpickle.load(path, trusted="tests")
    for trust in ([], ["--trust", "tests"]):
        assert main(["source", str(path), *trust]) == 2
        assert "--plain-containers" in capsys.readouterr().err


@pytest.mark.parametrize("trusted", [(), "tests"], ids=["untrusted", "absent"])
@pytest.mark.parametrize("as_module", [False, True])
def test_an_output_class_becomes_a_dict(forget, trusted, as_module):
    program = counting_program()
    data, x = graphpickle.dumps(program.module() if as_module else program), torch.randn(3, 8)
    expected = models.counting()(x, scale=2)
    forget()
    loaded = graphpickle.loads(data, trusted=trusted, plain_containers=True)
    found = (loaded if as_module else loaded.module())(x, scale=2)
    assert type(found) is dict and list(found) == ["values", "rows", "label"]
    torch.testing.assert_close(found["values"], expected.values)
    assert graphpickle.untrusted_names(graphpickle.dumps(loaded)) == []


def test_a_class_that_is_present_stays():
    loaded = graphpickle.loads(graphpickle.dumps(counting_program()), plain_containers=True)
    assert type(loaded.module()(torch.ones(2, 8), scale=2)) is Scores


def test_input_classes_become_plain_and_their_guards_hold(forget):
    def function(batch, pair):
        return Pair(batch.rows.view(2, -1) + pair.first, pair.second)

    class Model(torch.nn.Module):
        def forward(self, batch, pair):
            return function(batch, pair)

    inputs = Batch(torch.ones(6)), Pair(torch.ones(1), torch.zeros(1))
    program = export(Model(), inputs, dynamic_shapes=([{0: Dim.DYNAMIC}], Pair(None, None)))
    data = graphpickle.dumps(program)
    forget()
    loaded = graphpickle.loads(data, plain_containers=True)
    torch.testing.assert_close(loaded.example_inputs[0], ({"rows": inputs[0].rows}, tuple(inputs[1])))
    module, pair = loaded.module(), tuple(inputs[1])
    found = module({"rows": torch.ones(8)}, pair)
    assert type(found) is tuple and found[0].tolist() == [[2] * 4] * 2
    with pytest.raises(AssertionError, match="Guard failed"):
        module({"rows": torch.ones(7)}, pair)


def test_an_input_without_named_fields_becomes_a_tuple(forget):
    data = graphpickle.dumps(program_of(lambda s: s.items[0] - s.items[1], Sequence([torch.ones(2), torch.ones(2)])))
    forget()
    module = graphpickle.loads(data, plain_containers=True).module()
    assert module((torch.ones(2), torch.zeros(2))).tolist() == [1, 1]


def test_it_vouches_for_nothing_else(forget):
    data = graphpickle.dumps((counting_program(), models.counting))
    forget()
    with pytest.raises(UntrustedError) as caught:
        graphpickle.loads(data, plain_containers=True)
    assert caught.value.names == ["tests.compiled.models.counting"]
    assert "plain_containers" not in str(caught.value)


def test_a_transformers_model_loads_without_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes)).eval()
    ids = torch.tensor([[1, 2, 3]])
    graphpickle.dump(export(model, (ids,)), tmp_path / "bert.gpk")
    code = """
        import json, sys
        sys.modules["transformers"] = None
        import graphpickle, torch
        output = graphpickle.load(sys.argv[1], plain_containers=True).module()(torch.tensor([[1, 2, 3]]))
        print(json.dumps({key: value.tolist() for key, value in output.items()}))
    """
    found = {key: torch.tensor(value) for key, value in json.loads(run_python(code, tmp_path / "bert.gpk")).items()}
    torch.testing.assert_close(found, dict(model(ids)))
