"""Public forms of calls to torch's private functions."""
