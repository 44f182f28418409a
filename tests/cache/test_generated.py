"""Generated programs do what plain torch does: cold, unchanged, and with another setting or order of calls."""

import pytest

from tests.cache.restarts.generator import generated_case
from tests.cache.restarts.running import judge
from tests.cache.restarts.sequences import generated_sequence

pytestmark = pytest.mark.slow

SWEEP_SIZE, BATCH_SIZE, SAMPLE_SIZE = 5000, 100, 30
LEAST_SHARE_OF_HITS, LEAST_SHARE_OF_CHANGES = 0.95, 0.9


def assert_right_and_mostly_hits(cases, folder):
    verdicts = judge([cases[start : start + BATCH_SIZE] for start in range(0, len(cases), BATCH_SIZE)], folder)
    wrong = {verdict.case.name: verdict.wrong for verdict in verdicts if verdict.wrong}
    hits = sum(verdict.runs["unchanged"].is_hit for verdict in verdicts)
    telling = sum(verdict.changes for verdict in verdicts)
    print(f"{len(verdicts)} cases: {telling} change their answer, {len(wrong)} wrong, {hits} hit when unchanged")
    assert wrong == {}
    assert hits >= LEAST_SHARE_OF_HITS * len(cases) and telling >= LEAST_SHARE_OF_CHANGES * len(cases)


def test_a_sample(tmp_path):
    cases = [generate(seed) for generate in (generated_case, generated_sequence) for seed in range(SAMPLE_SIZE)]
    assert_right_and_mostly_hits(cases, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("generate", [generated_case, generated_sequence])
def test_thousands(generate, tmp_path):
    assert_right_and_mostly_hits([generate(seed) for seed in range(SWEEP_SIZE)], tmp_path)
