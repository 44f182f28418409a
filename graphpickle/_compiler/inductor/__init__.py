"""Building kernels with Inductor, capturing them and loading them. Only `runtime` and `layouts` are cheap to import."""
