"""The private torch APIs that only the codec needs."""
