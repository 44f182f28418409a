"""Private torch APIs that only the making of keys uses."""
