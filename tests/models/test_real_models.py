"""Real models load in a fresh process, and give identical outputs there."""

import copy

import pytest
import torch
from torch import fx, nn

import graphpickle as gp
from benchmarks import workloads
from tests.support.processes import REPOSITORY, run_python
from tests.support.round_trips import round_trip

pytestmark = pytest.mark.slow


def assert_same_in_a_fresh_process(folder, cases):
    """`cases` gives, by name: what to save, the arguments of each call, and what to trust."""
    for name, (saved, calls, trusted) in cases.items():
        gp.dump(saved, folder / f"{name}.gpk")
        assert bool(gp.untrusted_names(folder / f"{name}.gpk")) == bool(trusted)
        module = saved.module() if isinstance(saved, torch.export.ExportedProgram) else saved
        with torch.no_grad():
            gp.dump((calls, [module(*args) for args in calls], trusted, module.code), folder / f"{name}.expected")
    output = run_python(
        """
        import pathlib, sys, torch, graphpickle as gp

        for path in sorted(pathlib.Path(sys.argv[1]).glob("*.gpk")):
            calls, expected, trusted, code = gp.load(path.with_suffix(".expected"))
            loaded = gp.load(path, trusted=trusted)
            module = loaded.module() if isinstance(loaded, torch.export.ExportedProgram) else loaded
            with torch.no_grad():
                assert gp.differences([module(*args) for args in calls], expected) == [], path.name
            assert module.code == code, path.name
            print(path.stem)
        assert "transformers" not in sys.modules
        """,
        folder,
    )
    assert output.split() == sorted(cases)


class FirstOutput(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        # The copy is aligned, as loaded weights are. MKL rounds differently at the addresses of a mapped file.
        self.model, self.options = copy.deepcopy(model).eval(), options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def test_pretrained_models_through_export(tmp_path):
    from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification

    ids, pixels = torch.randint(0, 1000, (1, 12)), torch.randn(1, 3, 224, 224)
    models = {
        "resnet": (FirstOutput(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")), pixels),
        "gpt2": (FirstOutput(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), use_cache=False), ids),
        "bert": (FirstOutput(AutoModel.from_pretrained("distilbert/distilbert-base-uncased")), ids),
    }
    cases = {name: (torch.export.export(model, (x,)), [(x,)], []) for name, (model, x) in models.items()}
    assert_same_in_a_fresh_process(tmp_path, cases)
    for program, _, _ in cases.values():
        round_trip(program.graph_module)
    assert (tmp_path / "gpt2.gpk").stat().st_size < 0.84 * sum(p.nbytes for p in models["gpt2"][0].parameters())


def test_torchvision_classifiers_through_symbolic_trace(tmp_path):
    models = pytest.importorskip("torchvision.models")
    trust = {"efficientnet_b0": ["torchvision"], "swin_t": ["torchvision"], "convnext_tiny": ["torchvision"]}
    names = ("resnet18", "mobilenet_v3_small", "squeezenet1_1", "shufflenet_v2_x0_5", "densenet121", *trust)
    calls = [(torch.randn(1, 3, 64, 64),)]
    cases = {name: (fx.symbolic_trace(models.get_model(name).eval()), calls, trust.get(name, [])) for name in names}
    assert_same_in_a_fresh_process(tmp_path, cases)


@pytest.mark.parametrize("layers", [2, pytest.param(32, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("build", [workloads.llama_dynamo, workloads.llama_export])
def test_llama_at_two_sequence_lengths(build, layers, tmp_path):
    gm, inputs = build(layers)

    def at_length(length):
        is_ids = [torch.is_tensor(x) and x.dtype == torch.int64 for x in inputs]
        return [
            torch.randint(0, 64, (1, length)) if ids else length if type(x) is int else x
            for x, ids in zip(inputs, is_ids, strict=True)
        ]

    assert_same_in_a_fresh_process(tmp_path, {"llama": (gm, [at_length(9), at_length(23)], [])})
    round_trip(gm)


def test_the_example():
    output = run_python(
        "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')",
        REPOSITORY / "examples/save_and_reload.py",
    )
    assert "outputs are identical  True" in output
