"""`GraphCache.compile` and `GraphCache.activate`.

The cache has two levels inside torch.compile. `frames` is asked before Dynamo traces a frame, and a hit there skips
everything. A graph break only makes more frames. `graphs` stands in front of the backend, and a hit there skips the
compilers for a frame that had to be traced. A frame's entry holds the key of its graph's entry.
"""
