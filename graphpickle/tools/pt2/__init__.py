"""Reading torch.export's .pt2 archives under the trust rules of a payload.

torch's own reader unpickles, evaluates size expressions, imports what pytrees name and executes the graph's code. So
each such part is checked here first, torch builds the graph from what has passed, and the program then goes through
a save and a load like any other.
"""

from graphpickle.tools.pt2.reader import read_pt2
from graphpickle.tools.pt2.torch_private import write_programs

__all__ = ["read_pt2", "write_programs"]
