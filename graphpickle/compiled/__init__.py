"""An exported program together with its kernels. A load imports this package, so it leaves the compiler alone."""
