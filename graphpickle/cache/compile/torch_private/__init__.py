"""Private torch APIs that only the caching of compiled code uses."""
