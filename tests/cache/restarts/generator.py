"""Writes programs that read one setting through a combination of routes.

The setting becomes a value of some kind, which is put into nested containers, which a holder keeps. Some site of the
model reads it back and scales a tensor by it. In the tables, `{0}` is the expression so far.
"""

import random
from typing import NamedTuple

from tests.cache.restarts.cases import Case


class Layer(NamedTuple):
    make: str
    read: str
    needs: str = ""
    """Definitions that `make` uses."""


PLAIN = "class Plain:\n    def __init__(self, **fields): vars(self).update(fields)\n"
PINNED = "def pinned(tensor):\n    torch._dynamo.mark_static_address(tensor, guard=True)\n    return tensor\n"

VALUES = {
    "int": Layer("{0}", "{0}"),
    "float": Layer("{0} / 4", "{0}"),
    "bool": Layer("{0} == 2", "(2 if {0} else 3)"),
    "string": Layer("'mode' + str({0})", "(2 if {0} == 'mode2' else 3)"),
    "bytes": Layer("bytes({0})", "len({0})"),
    "None": Layer("None if {0} == 2 else 0", "(2 if {0} is None else 3)"),
    "number's type": Layer("1 if {0} == 2 else 1.0", "(2 if isinstance({0}, int) else 3)"),
    "enum": Layer("Mode({0})", "{0}.value", "class Mode(enum.Enum):\n    A = 2\n    B = 3\n"),
    "dtype": Layer("torch.half if {0} == 2 else torch.double", "(2 if {0} == torch.half else 3)"),
    "range": Layer("range({0})", "len({0})"),
    "size": Layer("torch.Size([{0}, 1])", "{0}[0]"),
    "length": Layer("[0] * {0}", "len({0})"),
    "order of keys": Layer("dict.fromkeys([{0}, 5 - {0}])", "next(iter({0}))"),
    "member": Layer("set(['a', str({0})])", "(2 if '2' in {0} else 3)"),
    "absent key": Layer("dict(k=3) if {0} == 3 else dict()", "{0}.get('k', 2)"),
    "absent attribute": Layer("Plain(k=3) if {0} == 3 else Plain()", "getattr({0}, 'k', 2)", PLAIN),
    "class": Layer("int if {0} == 2 else float", "(2 if {0} is int else 3)"),
    "function of torch": Layer("torch.sin if {0} == 2 else torch.cos", "{0}(x)"),
    "function": Layer("(lambda t: t + 2) if {0} == 2 else (lambda t: t + 3)", "{0}(x)"),
    "layer": Layer("nn.Hardtanh(0, {0})", "{0}(x)"),
    "shape": Layer("torch.ones({0})", "{0}.shape[0]"),
    "tensor": Layer("torch.full((4,), float({0}))", "{0}"),
    "parameter": Layer("nn.Parameter(torch.full((4,), float({0})), requires_grad=False)", "{0}"),
    "static address": Layer("pinned(torch.full((4,), float({0})))", "{0}", PINNED),
}
CONTAINERS = {
    "list": Layer("[0, {0}]", "{0}[1]"),
    "tuple": Layer("({0},)", "{0}[-1]"),
    "dict": Layer("dict(a={0})", "{0}['a']"),
    "dict.get": Layer("dict(a={0})", "{0}.get('a')"),
    "dict.values": Layer("dict(a={0})", "list({0}.values())[0]"),
    "OrderedDict": Layer("collections.OrderedDict(a={0})", "{0}['a']"),
    "defaultdict": Layer("collections.defaultdict(int, a={0})", "{0}['a']"),
    "ChainMap": Layer("collections.ChainMap(dict(), dict(a={0}))", "{0}['a']"),
    "mapping proxy": Layer("types.MappingProxyType(dict(a={0}))", "{0}['a']"),
    "deque": Layer("collections.deque([{0}])", "{0}[0]"),
    "namespace": Layer("types.SimpleNamespace(a={0})", "{0}.a"),
    "getattr": Layer("Plain(a={0})", "getattr({0}, 'a', None)", PLAIN),
    "__dict__": Layer("Plain(a={0})", "{0}.__dict__['a']", PLAIN),
    "named tuple": Layer("Row({0})", "{0}.a", "Row = collections.namedtuple('Row', 'a')\n"),
    "dataclass": Layer(
        "Record({0})",
        "{0}.a",
        "@dataclasses.dataclass(slots=True, eq=False)\nclass Record:\n    a: object\n",
    ),
    "property": Layer("Shown(b={0})", "{0}.a", PLAIN + "class Shown(Plain):\n    a = property(lambda self: self.b)\n"),
    "method": Layer("Asked(b={0})", "{0}.a()", PLAIN + "class Asked(Plain):\n    def a(self): return self.b\n"),
    "__getitem__": Layer(
        "Indexed(b={0})", "{0}[0]", PLAIN + "class Indexed(Plain):\n    def __getitem__(self, _): return self.b\n"
    ),
    "class attribute": Layer("type('Settings', (), dict(a=[{0}]))", "{0}.a[0]"),
    "closure": Layer("(lambda a: lambda: a)({0})", "{0}()"),
    "default": Layer("(lambda a={0}: a)", "{0}()"),
    "partial": Layer("functools.partial(lambda a: a, {0})", "{0}()"),
    "generator": Layer("yielding({0})", "next({0}())", "def yielding(a):\n    def g(): yield a\n    return g\n"),
    "module object": Layer(
        "module_of({0})", "{0}.a", "def module_of(a):\n    m = types.ModuleType('made')\n    m.a = a\n    return m\n"
    ),
}


class Holder(NamedTuple):
    read: str
    program: str = ""
    """`{0}` stands for the value."""
    file: str | None = None
    """The module that keeps the value as `K`, if the program does not."""


HOLDERS = {
    "global": Holder("K", "K = {0}"),
    "attribute": Holder("self.k", "def prepare(model): model.k = {0}"),
    "class attribute": Holder("self.k[0]", "def prepare(model): type(model).k = [{0}]"),
    "attribute of a child": Holder("self.child.k", "def prepare(model): model.child.k = {0}"),
    "closure": Holder("k()", "k = (lambda value: lambda: value)({0})"),
    "remembered": Holder("k()", "SOURCE = [{0}]\n@functools.lru_cache\ndef k(): return SOURCE[0]\nk()"),
    "thread-local": Holder("LOCAL.k", "import threading\nLOCAL = threading.local()\nLOCAL.k = {0}"),
    "other module": Holder("helper.K", file="helper"),
    "passed module": Holder("k(helper)", "def k(module): return module.K", "helper"),
    "returned module": Holder("config().K", "def config(): return helper", "helper"),
    "module in a container": Holder("CONFIGS['a'].K", "CONFIGS = dict(a=helper)", "helper"),
    "module by name": Holder("importlib.import_module('helper').K", file="helper"),
    "module in sys.modules": Holder("sys.modules['helper'].K", file="helper"),
    "late import": Holder("k()", "def k():\n    import late\n    return late.K", "late"),
}
"""The setting reaches these when the program starts."""

QUERIES = {
    "environ": "int(os.environ['CASE_K'])",
    "environ.get": "int(os.environ.get('CASE_K', '0'))",
    "getenv": "int(os.getenv('CASE_K'))",
    "presence in environ": "(3 if 'CASE_NEW' in os.environ else 2)",
    "default of getenv": "int(os.getenv('CASE_NEW', '2'))",
}
"""The traced code asks these itself."""
ENVIRONMENT = "os.environ['CASE_K'] = str($)\nif $ == 3: os.environ['CASE_NEW'] = '3'"

SITES = {
    "forward": "y = x * {0}",
    "inner function": "def scale(x): return x * {0}\ny = scale(x)",
    "loop": "y = x\nfor _ in range(2): y = y + {0}",
    "comprehension": "y = sum([x * {0} for _ in range(2)])",
    "context": "with torch.enable_grad(): y = x * {0}",
    "try": "try: y = x * {0}\nfinally: x = None",
}
MUTATIONS = {
    "buffer": "self.total.add_(y.detach())",
    "list": "self.seen.append(y.detach())",
    "attribute": "self.last = y.detach()",
}
MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.child, self.seen, self.last = nn.Identity(), [], None
        self.register_buffer("total", torch.zeros(4))
    def forward(self, x):
        {body}
        return y
def build():
    model = Model()
    globals().get("prepare", id)(model)
    return model
def state(model): return model.total, model.seen, model.last
"""
BREAK = "torch._dynamo.graph_break()"


def generated_case(seed):
    draw = random.Random(seed)
    way = "compile" if draw.random() < 0.4 else "export"
    backend = "aot_eager" if way == "compile" and draw.random() < 0.15 else "eager"
    marks = frozenset({"grad"} if draw.random() < 0.25 else ())
    route, text, read, other_file = (_asking if draw.random() < 0.1 else _holding)(draw)
    site = draw.choice(list(SITES))
    lines, extras = SITES[site].format(read).splitlines(), []
    if draw.random() < 0.3:
        mutation = draw.choice(list(MUTATIONS)) if way == "compile" else "buffer"  # An export keeps no other change.
        lines.append(MUTATIONS[mutation])
        extras.append(f"changes a {mutation}")
    if way == "compile" and draw.random() < 0.25:
        is_before = draw.random() < 0.7
        lines.insert(0 if is_before else len(lines), BREAK)
        extras.append("break before" if is_before else "break after")
    text += MODEL.format(body="\n        ".join(lines)) + other_file
    return Case(f"{seed}: {', '.join([way, backend, *marks, *route, site, *extras])}", text, way, backend, marks)


def _asking(draw):
    query = draw.choice(list(QUERIES))
    return [query], ENVIRONMENT, QUERIES[query], ""


def _holding(draw):
    holder_name, value_name = draw.choice(list(HOLDERS)), draw.choice(list(VALUES))
    container_names = draw.sample(list(CONTAINERS), draw.choice([0, 1, 1, 2, 2, 3]))
    holder, layers = HOLDERS[holder_name], [VALUES[value_name], *map(CONTAINERS.get, container_names)]
    made, read = draw.choice(["$", "$", "$$"]), holder.read
    for layer in layers:
        made = f"({layer.make.format(made)})"
    for layer in reversed(layers):
        read = layer.read.format(read)
    needs = "".join(dict.fromkeys(layer.needs for layer in layers))
    route = [holder_name, *reversed(container_names), value_name]
    if holder.file:
        return route, holder.program, read, f"--- {holder.file}.py\n{needs}K = {made}\n"
    return route, needs + holder.program.format(made), read, ""
