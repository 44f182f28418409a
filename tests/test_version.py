"""The version, which payloads record and errors quote, is that of the changelog's newest section."""

import re

import graphpickle
from tests.support.processes import REPOSITORY


def test_the_changelog_starts_with_this_version():
    newest, *older = re.findall(r"^## (.*)", (REPOSITORY / "CHANGELOG.md").read_text(), re.M)
    assert newest == graphpickle.__version__
    assert all(numbers(heading) < numbers(newest) for heading in older)


def numbers(heading):
    return [int(number) for number in re.match(r"(\d+)\.(\d+)\.(\d+)", heading).groups()]
