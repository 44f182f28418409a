"""Private torch APIs that only moving between devices uses."""
