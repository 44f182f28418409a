"""Real models, captured and written as source, then run where graphpickle cannot be imported."""

import ast
import re

import pytest
import torch
from torch import fx, nn

from graphpickle import normalize, to_source
from tests.inputs.hard_graphs import via_dynamo
from tests.interop.running import checked_source
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

vision = pytest.importorskip("torchvision.models")
transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def image(side=32):
    return {"x": torch.randn(2, 3, side, side)}


def tokens():
    return {"input_ids": torch.randint(3, 50, (2, 7)), "attention_mask": torch.ones(2, 7, dtype=torch.long).tril(4)}


def language_model(name, **config):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, use_cache=False, **config))


def mobilenet():
    block = vision.mobilenetv3.InvertedResidualConfig
    blocks = [block(8, 3, 16, 8, True, "RE", 1, 1, 1.0), block(8, 5, 16, 16, True, "HS", 2, 1, 1.0)]
    return vision.MobileNetV3(blocks, 16, num_classes=5)


def segmenter():
    backbone = vision._utils.IntermediateLayerGetter(mobilenet().features, {"1": "low", "2": "high"})
    return vision.segmentation.LRASPP(backbone, 8, 16, num_classes=3, inter_channels=8)


WHISPER = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 6, "vocab_size": 50, "pad_token_id": 0}
WHISPER.update({f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")})
CONVOLUTIONS = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "num_conv_pos_embeddings": 4}

MODELS = {
    "resnet": lambda: (vision.ResNet(vision.resnet.BasicBlock, [1, 1, 1, 1], num_classes=5), image()),
    "mobilenet_v3": lambda: (mobilenet(), image()),
    "densenet": lambda: (vision.DenseNet(4, (2, 2), 8, num_classes=5), image()),
    "convnext": lambda: (vision.ConvNeXt([vision.convnext.CNBlockConfig(8, None, 2)], num_classes=5), image()),
    "vit": lambda: (vision.VisionTransformer(32, 8, 1, 2, 16, 24, representation_size=8), image()),
    "swin": lambda: (vision.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [3, 3], num_classes=5), image()),
    "lraspp": lambda: (segmenter(), {"input": torch.randn(2, 3, 32, 32)}),
    "bert": lambda: (language_model("bert", **TEXT), tokens()),
    "gpt2": lambda: (language_model("gpt2", vocab_size=50, n_embd=16, n_layer=1, n_head=2), tokens()),
    "llama": lambda: (language_model("llama", **TEXT, num_key_value_heads=1), tokens()),
    "t5": lambda: (
        language_model("t5", vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2),
        {**tokens(), "decoder_input_ids": tokens()["input_ids"]},
    ),
    "whisper": lambda: (
        language_model("whisper", **WHISPER, encoder_layers=1, decoder_layers=1),
        {"input_features": torch.randn(2, 4, 12), "decoder_input_ids": tokens()["input_ids"]},
    ),
    "wav2vec2": lambda: (language_model("wav2vec2", **TEXT, **CONVOLUTIONS), {"input_values": torch.randn(2, 64)}),
}

WITHOUT_GRAPHPICKLE = """
    import pathlib, runpy, sys
    sys.modules.update(dict.fromkeys(["graphpickle", "transformers", "torchvision"]))
    import torch

    for path in sorted(pathlib.Path(sys.argv[1]).glob("*.py")):
        state_dict, inputs, expected = torch.load(path.with_suffix(".pt"))
        model = runpy.run_path(str(path))["GraphModule"]()
        model.load_state_dict(state_dict)
        torch.testing.assert_close(model(*inputs), expected, rtol=1e-5, atol=1e-5, msg=lambda text: f"{path}: {text}")
        print(path.stem)
"""


def make(name):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    for parameter in model.parameters():  # Some start as zeros, which would hide everything before them.
        nn.init.normal_(parameter, std=0.2)
    return model.eval(), inputs


def private_names(source):
    called = [ast.unparse(node.func) for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    return {name for name in called if re.search(r"\._(?!_)", name)}


def test_dynamo_captures_run_without_graphpickle(tmp_path):
    rewritten = set()
    for name in MODELS:
        model, inputs = make(name)
        gm, args = via_dynamo(lambda inputs, model=model: model(**inputs), inputs)
        source = to_source(gm)
        assert private_names(source) == set(), name
        assert "torch._C" not in source + normalize(gm).code, name
        rewritten |= private_names(gm.code)
        (tmp_path / f"{name}.py").write_text(source)
        torch.save((gm.state_dict(), args, gm(*args)), tmp_path / f"{name}.pt")
    assert {"torch._C._nn.linear", "torch._C._nn.pad", "torch._weight_norm"} <= rewritten
    assert run_python(WITHOUT_GRAPHPICKLE, tmp_path).split() == sorted(MODELS)


@pytest.mark.parametrize("name", ["resnet", "mobilenet_v3", "convnext", "vit", "swin"])
def test_symbolic_traces(name):
    model, inputs = make(name)
    checked_source(fx.symbolic_trace(model), inputs["x"])


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_exported_modules(name):
    model, inputs = make(name)
    checked_source(torch.export.export(model, tuple(inputs.values())).module(), *inputs.values())
