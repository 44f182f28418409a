"""diffusers' compile_repeated_blocks, which calls Module.compile on each block."""

import sys

import torch
from diffusers import FluxTransformer2DModel

model = FluxTransformer2DModel(
    in_channels=4,
    num_layers=2,
    num_single_layers=3,
    attention_head_dim=8,
    num_attention_heads=2,
    joint_attention_dim=8,
    pooled_projection_dim=8,
    axes_dims_rope=(2, 2, 4),
).eval()
inputs = {
    "hidden_states": torch.randn(1, 4, 4),
    "encoder_hidden_states": torch.randn(1, 3, 8),
    "pooled_projections": torch.randn(1, 8),
    "timestep": torch.ones(1),
    "img_ids": torch.rand(4, 3),
    "txt_ids": torch.rand(3, 3),
}
with torch.no_grad():
    expected = model(**inputs).sample
    model.compile_repeated_blocks(fullgraph=True, backend=sys.argv[1])
    torch.testing.assert_close(model(**inputs).sample, expected, atol=1e-4, rtol=1e-4)
print("graphs traced:", torch._dynamo.utils.counters["stats"]["unique_graphs"])
