"""Private torch APIs that only comparing uses."""
