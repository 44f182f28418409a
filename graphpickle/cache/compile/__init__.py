"""`GraphCache.compile`."""
