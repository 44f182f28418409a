"""Private torch APIs that only the rewriting of calls uses."""
