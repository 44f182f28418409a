"""Other people's architectures, each as small as it can be built.

`FAMILIES[name]()` returns `(model, make_inputs)`. `make_inputs(size)` returns `(args, kwargs)`, where `size` is the
batch size. Both are seeded, and the model is in evaluation mode.
"""

import functools

import torch

VOCABULARY = 32
ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
}
DECODER = {**ENCODER, "num_key_value_heads": 1, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
GPT = {"vocab_size": VOCABULARY, "n_layer": 1, "n_head": 2, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2}
PATCHES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
BART = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "max_position_embeddings": 32,
    "use_cache": False,
}
T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}


def seeded(size):
    return torch.Generator().manual_seed(size)


def token_ids(size, length=6):
    return torch.randint(3, VOCABULARY, (size, length), generator=seeded(size))


def tokens(size):
    return (), {"input_ids": token_ids(size)}


def token_pairs(size):
    return (), {"input_ids": token_ids(size), "decoder_input_ids": token_ids(size, 5)}


def images(size, side=16):
    return (torch.randn(size, 3, side, side, generator=seeded(size)),), {}


def from_transformers(class_name, settings, make_inputs=tokens):
    def build():
        import transformers

        model_class = getattr(transformers, class_name)
        torch.manual_seed(0)
        return model_class(model_class.config_class(**settings)).eval(), make_inputs

    return build


def from_timm(class_path, side=16, **settings):
    def build():
        import timm

        model_class = functools.reduce(getattr, class_path.split("."), timm.models)
        torch.manual_seed(0)
        return model_class(num_classes=4, **settings).eval(), functools.partial(images, side=side)

    return build


def from_torchvision(construct):
    def build():
        import torchvision

        torch.manual_seed(0)
        return construct(torchvision.models).eval(), images

    return build


def resnet(models):
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=4)
    model.layer2 = model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(64, 4)
    return model


def mobilenet(models):
    return models.MobileNetV2(num_classes=4, width_mult=0.25, inverted_residual_setting=[[2, 32, 1, 1]])


def efficientnet(models):
    block = models.efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1)
    return models.EfficientNet([block], dropout=0.1, num_classes=4, last_channel=16)


def densenet(models):
    return models.DenseNet(growth_rate=4, block_config=(2,), num_init_features=8, num_classes=4)


def convnext(models):
    return models.ConvNeXt([models.convnext.CNBlockConfig(8, None, 2)], num_classes=4)


def swin(models):
    return models.SwinTransformer([4, 4], 8, depths=[2], num_heads=[2], window_size=[2, 2], num_classes=4)


FAMILIES = {
    "bert": from_transformers("BertModel", ENCODER),
    "albert": from_transformers("AlbertModel", {**ENCODER, "embedding_size": 8}),
    "roberta": from_transformers("RobertaModel", ENCODER),
    "deberta": from_transformers("DebertaV2Model", {**ENCODER, "relative_attention": True, "pos_att_type": ["c2p"]}),
    "mpnet": from_transformers("MPNetModel", ENCODER),
    "gpt2": from_transformers("GPT2LMHeadModel", {**GPT, "n_embd": 16, "n_positions": 32}),
    "bloom": from_transformers("BloomForCausalLM", {**GPT, "hidden_size": 16}),
    "gpt_neox": from_transformers("GPTNeoXForCausalLM", DECODER),
    "opt": from_transformers("OPTForCausalLM", {**DECODER, "ffn_dim": 32, "word_embed_proj_dim": 16}),
    "llama": from_transformers("LlamaForCausalLM", DECODER),
    "qwen3": from_transformers("Qwen3ForCausalLM", {**DECODER, "head_dim": 8}),
    "gemma2": from_transformers("Gemma2ForCausalLM", {**DECODER, "head_dim": 8, "sliding_window": 4}),
    "phi": from_transformers("PhiForCausalLM", DECODER),
    "mixtral": from_transformers("MixtralForCausalLM", {**DECODER, "num_local_experts": 2}),
    "t5": from_transformers("T5Model", {**T5, "use_cache": False}, token_pairs),
    "bart": from_transformers("BartModel", BART, token_pairs),
    "vit": from_transformers("ViTModel", {**PATCHES, "intermediate_size": 32}, images),
    "clip": from_transformers("CLIPVisionModel", {**PATCHES, "intermediate_size": 32}, images),
    "mlp_mixer": from_timm("MlpMixer", img_size=16, patch_size=8, num_blocks=1, embed_dim=8),
    "beit": from_timm("Beit", img_size=16, patch_size=8, depth=1, embed_dim=8, num_heads=2, use_rel_pos_bias=True),
    "convmixer": from_timm("ConvMixer", dim=8, depth=1, kernel_size=3, patch_size=4),
    "poolformer": from_timm("MetaFormer", depths=(1,), dims=(8,)),
    "resnet": from_torchvision(resnet),
    "mobilenet": from_torchvision(mobilenet),
    "efficientnet": from_torchvision(efficientnet),
    "densenet": from_torchvision(densenet),
    "convnext": from_torchvision(convnext),
    "swin": from_torchvision(swin),
}
