"""The built-in rules. They name the private kernels of torch and of its plug-ins."""
