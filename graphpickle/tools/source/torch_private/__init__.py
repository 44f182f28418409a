"""The private torch APIs that only the writer of source uses."""
