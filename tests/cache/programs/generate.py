"""transformers' generate, which compiles the model's call itself when the cache of keys and values is static."""

import sys

import torch
from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

config = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
device = sys.argv[2] if sys.argv[2:] else "cpu"
model = LlamaForCausalLM(config).eval().to(device)
compiling = CompileConfig(backend=sys.argv[1], mode="default")
compiling._compile_all_devices = True
settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
settings |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
for prompt in torch.tensor([[[3, 4, 5]], [[9, 8, 7]]], device=device):
    got = model.generate(prompt, cache_implementation="static", compile_config=compiling, **settings)
    torch.testing.assert_close(got.logits, model.generate(prompt, **settings).logits)
print("graphs traced:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
