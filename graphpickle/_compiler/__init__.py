"""Everything that knows Dynamo or Inductor. `support.py` lists what it needs of torch, and checks that it is there."""


class Bypass(Exception):
    """This trace cannot be cached: no key could tell whether it is still right, or its result cannot be stored."""
