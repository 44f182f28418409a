import pytest

from graphpickle.errors import UsageError
from graphpickle.switches import is_on


@pytest.mark.parametrize("text", ["1", "true", " True\n", "YES", "on", "0", "false", " False ", "No", "OFF", "", " "])
def test_spellings(text, monkeypatch):
    monkeypatch.setenv("SWITCH", text)
    assert is_on("SWITCH") == (text.strip().lower() in ("1", "true", "yes", "on"))


def test_an_absent_switch_is_off_and_a_doubtful_one_is_refused(monkeypatch):
    monkeypatch.delenv("SWITCH", raising=False)
    assert not is_on("SWITCH")
    monkeypatch.setenv("SWITCH", "maybe")
    with pytest.raises(UsageError, match="SWITCH is 'maybe'"):
        is_on("SWITCH")
