"""The private torch APIs that compiled programs use."""
