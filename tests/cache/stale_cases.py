"""Programs in which `$` stands for one value. When it goes from 2 to 3, the answer changes and no key may stay."""

PRELUDE = """
import contextlib, dataclasses, enum, functools, os, types, typing
import numpy, torch
from torch import nn
import case_helper
"""
CALLER = """
class Model(nn.Module):
    def forward(self, x):
        return f(x)
"""

# Each defines `f`, or `Model`, or `build`. What follows "---" is the module `case_helper`.
CASES = {
    "function body": "def f(x): return x * $",
    "callee": "def g(x): return x * $\ndef f(x): return g(x) + 1",
    "callee in another module": "def f(x): return case_helper.g(x)\n---\ndef g(x): return x * $",
    "callee's callee": "def f(x): return case_helper.g(x)\n---\ndef h(x): return x * $\ndef g(x): return h(x)",
    "callee imported in the body": "def f(x):\n from case_helper import g\n return g(x)\n---\ndef g(x): return x * $",
    "value imported in the body": "def f(x):\n from case_helper import K\n return x * K\n---\nK = $",
    "choice of callee": "def g2(x): return x * 2\ndef g3(x): return x * 3\ng = g$\ndef f(x): return g(x)",
    "choice of torch function": "g = {2: torch.sin, 3: torch.cos}[$]\ndef f(x): return g(x)",
    "choice of operator": "g = {2: torch.ops.aten.sin, 3: torch.ops.aten.cos}[$].default\ndef f(x): return g(x)",
    "global": "K = $\ndef f(x): return x * K",
    "global float": "K = $.5\ndef f(x): return x * K",
    "global's type": "K = {2: 1, 3: 1.0}[$]\ndef f(x): return x.long() * K",
    "sign of zero": "K = {2: 0.0, 3: -0.0}[$]\ndef f(x): return torch.copysign(x, torch.full_like(x, K))",
    "global string": "K = 'mode$'\ndef f(x): return x * 2 if K == 'mode2' else x * 3",
    "global of a callee": "def f(x): return case_helper.g(x)\n---\nK = $\ndef g(x): return x * K",
    "attribute of a module": "def f(x): return x * case_helper.K\n---\nK = $",
    "computed attribute of a module": "def f(x): return x * getattr(case_helper, 'K' + 'K'[:1].lower())\n---\nKk = $",
    "item of a global": "K = {'a': [1, $]}\ndef f(x): return x * K['a'][1]",
    "length of a global": "K = [1] * $\ndef f(x): return x * len(K)",
    "order of a dict": "K = dict.fromkeys([$, 5 - $])\ndef f(x): return x * next(iter(K))",
    "member of a set": "K = {$, 7}\ndef f(x): return x * 2 if 2 in K else x * 3",
    "global object": "K = types.SimpleNamespace(k=$)\ndef f(x): return x * K.k",
    "dataclass": "@dataclasses.dataclass(frozen=True)\nclass C:\n k: int = $\ndef f(x): return x * C().k",
    "thread-local value": "import threading\nK = threading.local()\nK.k = $\ndef f(x): return x * K.k",
    "slots": "class C:\n __slots__ = ('k',)\nK = C()\nK.k = $\ndef f(x): return x * K.k",
    "named tuple": "class C(typing.NamedTuple):\n k: int\nK = C($)\ndef f(x): return x * K.k",
    "enum value": "class E(enum.Enum):\n A = $\ndef f(x): return x * E.A.value",
    "enum member": "class E(enum.Enum):\n A = 2\n B = 3\nK = E($)\ndef f(x): return x if K is E.A else -x",
    "sentinel": "A = object()\nK = A if $ == 2 else object()\ndef f(x): return x if K is A else -x",
    "identity of lists": "A = [1]\nK = A if $ == 2 else [1]\ndef f(x): return x if K is A else -x",
    "sentinel in an attribute": (
        "A = object()\nclass Model(nn.Module):\n def forward(self, x): return x if self.k[0] is A else -x\n"
        "def build():\n m = Model()\n m.k = [A if $ == 2 else object()]\n return m"
    ),
    "shadowed builtin": "if $ == 3:\n def abs(x): return -x\ndef f(x): return abs(x)",
    "closure": "def make(k):\n return lambda x: x * k\nf = make($)",
    "closure of a callee": "def make(k):\n return lambda x: x * k\ng = make($)\ndef f(x): return g(x)",
    "default argument": "def f(x, k=$): return x * k",
    "keyword default of a callee": "def g(x, *, k=$): return x * k\ndef f(x): return g(x)",
    "function attribute": "def g(x): return x * g.k\ng.k = $\ndef f(x): return g(x)",
    "partial": "def g(x, k): return x * k\nf = functools.partial(g, k=$)",
    "decorator": "def d(g):\n return functools.wraps(g)(lambda x: g(x) * $)\n@d\ndef f(x): return x + 1",
    "torch's decorator": "@torch.no_grad()\ndef g(x): return x * $\ndef f(x): return g(x)",
    "remembered answer": "K = $\n@functools.lru_cache\ndef k(): return K\nk()\ndef f(x): return x * k()",
    "generator": "def ks():\n yield $\ndef f(x): return x * sum(ks())",
    "context manager": "@contextlib.contextmanager\ndef c():\n yield $\ndef f(x):\n with c() as k: return x * k",
    "environment variable": "os.environ['CASE_K'] = '$'\ndef f(x): return x * int(os.environ.get('CASE_K'))",
    "static method": "class C:\n @staticmethod\n def g(x): return x * $\ndef f(x): return C.g(x)",
    "bound method": "class C:\n def g(self, x): return x * self.k\nc = C()\nc.k = $\nf = c.g",
    "callable object": "class C:\n def __call__(self, x): return x * $\nf = C()",
    "branch of cond": "K = $\ndef a(x): return x * K\ndef f(x): return torch.cond(x.sum() > 0, a, torch.neg, (x,))",
    "function allowed in the graph": (
        "K = $\n@torch.compiler.allow_in_graph\ndef g(x): return x * K\ndef f(x): return g(x)"
    ),
    "constant result": "K = $\n@torch.compiler.assume_constant_result\ndef k(): return K\ndef f(x): return x * k()",
    "forward": "class Model(nn.Module):\n def forward(self, x): return x * $",
    "forward of a base class": "class B(nn.Module):\n def forward(self, x): return x * $\nclass Model(B): pass",
    "forward of a child": (
        "class C(nn.Module):\n def forward(self, x): return x * $\ndef build(): return nn.Sequential(nn.Tanh(), C())"
    ),
    "method": "class Model(nn.Module):\n def g(self, x): return x * $\n def forward(self, x): return self.g(x)",
    "new override": (
        "class B(nn.Module):\n def g(self, x): return x\n def forward(self, x): return self.g(x)\n"
        "class Model(B):\n if $ == 3:\n  def g(self, x): return -x"
    ),
    "property": "class Model(nn.Module):\n k = property(lambda self: $)\n def forward(self, x): return x * self.k",
    "class attribute": "class Model(nn.Module):\n k = $\n def forward(self, x): return x * self.k",
    "module attribute": "def build(): return nn.Sequential(nn.Hardtanh(0, $))",
    "new module attribute": (
        "class Model(nn.Module):\n def forward(self, x): return x * getattr(self, 'k', 2)\n"
        "def build():\n m = Model()\n if $ == 3: m.k = 3\n return m"
    ),
    "config object": (
        "class Model(nn.Module):\n def forward(self, x): return x * self.config.k\n"
        "def build():\n m = Model()\n m.config = types.SimpleNamespace(k=$)\n return m"
    ),
    "module held as an attribute": (
        "class Model(nn.Module):\n def forward(self, x): return x * self.config.K\n"
        "def build():\n m = Model()\n m.config = case_helper\n return m\n---\nK = $"
    ),
    "class of a child": "def build(): return nn.Sequential({2: nn.Tanh, 3: nn.Sigmoid}[$]())",
    "number of children": "def build(): return nn.Sequential(*[nn.Tanh() for _ in range($)])",
    "training flag": "def build(): return nn.Sequential(nn.Dropout(1.0)).train($ == 2)",
    "new hook": (
        "def build():\n m = nn.Sequential(nn.Tanh())\n"
        " if $ == 3: m[0].register_forward_hook(lambda m, i, o: -o)\n return m"
    ),
    "body of a hook": "def build():\n m = nn.Tanh()\n m.register_forward_hook(lambda m, i, o: o * $)\n return m",
    "replaced forward": "def build():\n m = nn.Sequential(nn.Tanh())\n m[0].forward = lambda x: x * $\n return m",
    "graph module": "def build(): return nn.Sequential(torch.fx.symbolic_trace(lambda x: torch.sin(x) * $))",
}

# Tensors are bound live, so a new value is a hit with a new answer.
TENSOR_CASES = {
    "global tensor": "K = torch.full((4,), $.0)\ndef f(x): return x * K",
    "global array": "K = numpy.full(4, $.0, 'float32')\ndef f(x): return x * torch.from_numpy(K)",
    "tensor in a closure": "def make(k):\n return lambda x: x * k\nf = make(torch.full((4,), $.0))",
    "plain tensor attribute": (
        "class Model(nn.Module):\n def forward(self, x): return x * self.k\n"
        "def build():\n m = Model()\n m.k = torch.full((4,), $.0)\n return m"
    ),
}
