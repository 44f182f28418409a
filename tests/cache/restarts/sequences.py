"""Writes programs that are called several times, with floats, ints and shapes that change from call to call.

The setting chooses the order of the calls, so the "changed" run meets the stored variants in another order.
"""

import random

from tests.cache.restarts.cases import Case

# `a` is a float between 0 and 1, and `n` a small int.
WITH_FLOAT = [
    "x * a",
    "x.clamp(-a, a) * a",
    "x.add(x.flip(0), alpha=-a)",
    "x.clone().mul_(1 - a * 0.01).add_(x, alpha=-a)",
    "x.clone().div_(1 - a)",
    "x * x.new_full((1,), 1 - a).div_(1 - a / 2)",
    "nn.functional.leaky_relu(x - 2, a) * a",
    "x.abs() ** a",
    "x + torch.full_like(x, a)",
    "x * a if a > 0.3 else x - a",
    "x.lerp(x * 2, a)",
    "x * math.sqrt(a)",
    "x * int(a * 10)",
    "x * max(a, 0.25)",
    "torch.where(x > 2, x, a)",
]
WITH_INT = [
    "x + n",
    "x.roll(n)",
    "x.repeat(n)",
    "x if n % 2 else -x",
    "x[:n] * n",
    "x * (n // 2)",
    "x.sum() + torch.arange(n)",
]
WITH_SHAPE = ["x / len(x)", "x.view(-1, 2).sum(1) if len(x) % 2 == 0 else x", "x + torch.arange(len(x))", "x.cumsum(0)"]
VARYING = {
    "a": (WITH_FLOAT, [0.001, 0.05, 0.1, 0.2, 0.5, 0.8]),
    "n": (WITH_INT, [1, 2, 3, 4, 5]),
    "size": (WITH_SHAPE, [1, 2, 3, 4, 6, 7]),
}
FIXED = {"a": 0.4, "n": 2, "size": 4}

# How the numbers reach the code. Each defines `calls(compile)`, which returns a function of `x`, `a` and `n`.
ROUTES = {
    "arguments": """
def f(x, a, n): {body}
def calls(compile): return compile(f)
""",
    "globals": """
def f(x): {body}
def calls(compile):
    run = compile(f)
    return lambda x, a, n: (globals().update(a=a, n=n), run(x))[1]
""",
    "parameter group": """
def f(x, group):
    a, n = group["lr"], group["step"]; {body}
def calls(compile):
    run, group = compile(f), dict()
    return lambda x, a, n: (group.update(lr=a, step=n), run(x, group))[1]
""",
    "attributes": """
class Block(nn.Module):
    def forward(self, x):
        a, n = self.a, self.n; {body}
def calls(compile):
    block = Block()
    run = compile(block)
    return lambda x, a, n: (vars(block).update(a=a, n=n), run(x))[1]
""",
    "repeated blocks": """
class Block(nn.Module):
    def __init__(self, a, n):
        super().__init__()
        self.a, self.n = a, n
    def forward(self, x):
        a, n = self.a, self.n; {body}
def calls(compile): return lambda x, a, n: compile(Block(a, n))(x)
""",
}
DRIVER = """
import math
CALLS, ORDERS = {calls}, {{2: {first}, 3: {second}}}
def drive_compiler(compile):
    call = calls(compile)
    return [(number, call(torch.arange(1.0, size + 1), a, n)) for number in ORDERS[$] for a, n, size in [CALLS[number]]]
"""


def generated_sequence(seed):
    draw = random.Random(seed)
    varying = draw.choice([["a"], ["a"], ["a"], ["n"], ["size"], ["a", "n"], ["a", "size"], ["n", "size"]])
    # Only AOTAutograd specializes on a float behind Dynamo's back.
    backend = "aot_eager" if draw.random() < (0.5 if "a" in varying else 0.15) else "eager"
    route, marks = draw.choice(list(ROUTES)), frozenset(["activated"] if draw.random() < 0.6 else [])
    steps = [draw.choice(VARYING[name][0]) for name in varying]
    values = {name: draw.sample(VARYING[name][1], 3) if name in varying else [FIXED[name]] * 3 for name in FIXED}
    first = [0, 1, 2, draw.randrange(2)]
    second = draw.choice([[2, 1, 0, 2], [1, 2, 0, 1], [2, 0, 1, 0], [1, 0, 2, 1], [0, 2, 1, 2]])
    text = ROUTES[route].format(body="".join(f"x = {step}; " for step in steps) + "return x")
    text += DRIVER.format(calls=list(zip(*values.values(), strict=True)), first=first, second=second)
    return Case(f"sequence {seed}: {', '.join([backend, route, *marks, *steps])}", text, "compile", backend, marks)
