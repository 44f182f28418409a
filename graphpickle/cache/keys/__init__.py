"""Cache keys: what a trace depends on, as text that means the same in any process.

A miss runs the trace under a `watcher`, which writes a log. `derive` turns the log into a list of `dependencies`, which
is stored as a manifest (`manifests`). A look-up (`entries`) has an `observer` observe each manifest's dependencies
again, mostly by hashing values with `describe`. The hash of what it sees is the key.
"""
