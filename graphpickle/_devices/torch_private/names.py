"""The private names of torch by which a move recognises calls. Rules have their own, in rules/torch_private."""

import re

# Modules whose functions bear the names of the ATen operators that they call, each with the prefix that it drops.
BINDINGS = {
    "torch": "",
    "torch._C._VariableFunctions": "",
    "torch._C._nn": "",
    "torch.nn.functional": "",
    "torch.fft": "fft_",
    "torch.linalg": "linalg_",
}

ENTER_AUTOCAST = "torch.amp.autocast_mode._enter_autocast"
EXIT_AUTOCAST = "torch.amp.autocast_mode._exit_autocast"

# Streams, events and Triton kernels, which stay with whichever accelerator they were saved on.
OF_ANY_ACCELERATOR = re.compile(
    r"torch\.ops\.(streams\.|higher_order\.(triton_kernel_|graphsafe_run_)|aten\.record_stream).*"
    r"|torch\.(Tensor\.record_stream|Stream|Event|accelerator\..*|_dynamo\.variables\.streams\..*)"
)

# With half_to_float=True these run on accelerators alone.
WIDENING_SOFTMAXES = ("aten._softmax.", "aten._log_softmax.")

# The rest are the starts of ATen's names. Every backend has these operators, and lays their results out in its own
# way: always, or if some tensor is not contiguous.
ALWAYS_VARYING_STRIDES = ("scaled_dot_product_attention", "_linalg_svd", "linalg_svd", "svd", "fft_", "_fft_", "stft")
SOMETIMES_VARYING_STRIDES = (
    "conv", "_conv", "batch_norm", "native_batch_norm", "_native_batch_norm", "group_norm", "native_group_norm",
    "instance_norm", "rms_norm", "pixel_", "channel_shuffle", "upsample_", "interpolate", "max_pool", "avg_pool",
    "adaptive_", "_adaptive_", "reflection_pad", "replication_pad", "pad", "roll",
)  # fmt: skip
READING_STRIDES = ("view", "_unsafe_view", "as_strided", "_reshape_alias", "stride", "sym_stride")
