"""The one private name of torch that the command needs. It must not import torch."""

COMPILER_MODULE = "torch._dynamo"
"""torch.compile imports it at its first use."""
