"""`GraphCache.compile` and `GraphCache.activate`.

The cache stands at two places inside torch.compile. `frames` is asked before Dynamo traces a frame, and a hit there
skips everything. A graph break only makes more frames. `graphs` is Dynamo's backend, and a hit there skips the
compilers, for a frame that had to be traced. A frame's entry names the entry of its graph.
"""
