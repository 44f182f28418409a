"""The Python blocks of each page run, top to bottom, in a fresh process; and links lead somewhere."""

import re

import pytest

from tests.support.processes import REPOSITORY, run_python

PAGES = {path.name: path for path in (REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md")))}
EXAMPLES = {name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for name, page in PAGES.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if EXAMPLES[name]])
def test_examples(name, tmp_path):
    if "import tvm" in "".join(EXAMPLES[name]):
        pytest.importorskip("tvm")
    (tmp_path / "example.py").write_text("\n".join([*EXAMPLES[name], "print('reached the end')"]))
    output = run_python(
        "import runpy; runpy.run_path('example.py', run_name='__main__')",
        cwd=tmp_path,
        env={"GRAPHPICKLE_CACHE": str(tmp_path / "cache")},
    )
    assert output.endswith("reached the end\n")


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    prose = re.sub(r"^```.*?^```", "", PAGES[name].read_text(), flags=re.M | re.S)
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
