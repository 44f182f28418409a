"""Small programs that depend on one setting, which is 2 at first and then 3.

In a program's text, `$` is the setting as it arrives from outside, and `$$` is the setting edited into the source.
A line `--- NAME` starts another file. A program defines `f`, `Model` or `build`, and may define `backend` and:

- `example()`, which returns the arguments;
- `state(model)`, which returns what the calls may have changed;
- `drive(run, model)`, which makes the calls itself and returns what is to be compared;
- `drive_compiler(compile)`, in place of all else, which also compiles for itself.
"""

import dataclasses
import re
from pathlib import Path

WAYS = ("compile", "break", "export", "strict")
"""With "break" the program is compiled behind a graph break, and with "strict" it is exported by Dynamo."""

PRELUDE = """\
import abc, collections, contextlib, dataclasses, enum, functools, importlib, os, pathlib, sys, types, typing
import numpy, torch
from torch import nn
from tests.cache.restarts import native
from tests.cache.restarts.running import setting
"""


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    text: str
    way: str
    backend: str = "eager"
    marks: frozenset[str] = frozenset()
    """Any of:

    - "grad": gradients are compared too;
    - "live": the changed run must hit;
    - "refused": the cache may decline, with one warning;
    - "seeded": it depends on the hash seed, so only a run with the same one must hit;
    - "activated": `drive_compiler` gets torch.compile under `activate()`, and not `cache.compile`;
    - "verify": only verification can notice the change;
    - "checked": the changed run verifies its hits, and must find nothing;
    - "alone": it changes the whole process, or may read every module in it.
    """

    @property
    def is_verified(self):
        return not self.marks.isdisjoint({"verify", "checked"})

    def files(self, number, value):
        """Modules, operators and environment variables get the case's number, since one process may run many cases."""
        text = self.text.replace("$$", str(value)).replace("$", "setting()")
        text = re.sub(r"\b(helper|late|demo|vendor|CASE_[A-Z]+)\b", rf"\1_{number}", text)
        main, *others = re.split(r"^--- (\S+)\n", text, flags=re.MULTILINE)
        files = dict(zip(others[::2], others[1::2], strict=True))
        for name in files:
            if name.endswith(".py") and name.startswith(("helper", "late")):
                files[name] = PRELUDE + files[name]
        imports = f"import helper_{number}\n" if f"helper_{number}.py" in files else ""
        return {**files, f"program_{number}.py": PRELUDE + imports + main}


def written_cases():
    """Those in `programs/`. Each starts with `=== name: words`, where the words are ways, a backend and marks."""
    for path in sorted(Path(__file__).with_name("programs").glob("*.txt")):
        _, *pieces = re.split(r"^=== (.+)\n", path.read_text(), flags=re.MULTILINE)
        for title, text in zip(pieces[::2], pieces[1::2], strict=True):
            name, _, rest = title.partition(":")
            words = frozenset(rest.split())
            backend = next(iter(words & {"aot_eager", "inductor"}), "eager")
            for way in [way for way in WAYS if way in words] or ["compile", "export"]:
                yield Case(f"{path.stem}/{name}/{way}", text, way, backend, words)


def in_batches(cases):
    together = [case for case in cases if "alone" not in case.marks]
    return [together, *([case] for case in cases if "alone" in case.marks)]
