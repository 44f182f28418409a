"""What a trace depends on, as text that means the same in any process.

`describe` turns one value into text. A probe (`probes`) names one thing to describe, such as a global or a file.
`reads` finds the probes that a trace needs while `watching` it run, and `variants` looks entries up by them.
"""


class Uncacheable(Exception):
    """No key could tell whether this trace is still right, or its result cannot be stored."""
