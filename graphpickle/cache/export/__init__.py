"""`GraphCache.export`."""
