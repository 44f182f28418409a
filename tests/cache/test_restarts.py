"""Cold, unchanged and changed runs in fresh processes do what eager execution does."""

import pytest

from tests.cache.restarts.cases import in_batches, written_cases
from tests.cache.restarts.generator import generated_case
from tests.cache.restarts.running import judge

SWEEP_SIZE, BATCH_SIZE, QUICK_SIZE = 5000, 100, 50
LEAST_SHARE_OF_HITS = 0.9

WRITTEN = list(written_cases())
QUICK = [case for case in WRITTEN if "quick" in case.marks]
SLOW = [case for case in WRITTEN if "quick" not in case.marks]


def by_name(verdicts):
    return {verdict.case.name: verdict for verdict in verdicts}


@pytest.fixture(scope="module")
def quick_verdicts(tmp_path_factory):
    batches = [*in_batches(QUICK), [generated_case(seed) for seed in range(QUICK_SIZE)]]
    return by_name(judge(batches, tmp_path_factory.mktemp("quick")))


@pytest.fixture(scope="module")
def slow_verdicts(tmp_path_factory):
    return by_name(judge(in_batches(SLOW), tmp_path_factory.mktemp("slow")))


@pytest.mark.parametrize("name", [case.name for case in QUICK])
def test_a_written_program(name, quick_verdicts):
    assert quick_verdicts[name].faults() == []


@pytest.mark.sweep
@pytest.mark.parametrize("name", [case.name for case in SLOW])
def test_every_other_written_program(name, slow_verdicts):
    assert slow_verdicts[name].faults() == []


def assert_right_and_mostly_hits(verdicts):
    wrong = {verdict.case.name: verdict.wrong for verdict in verdicts if verdict.wrong}
    hits = sum(verdict.runs["unchanged"].is_hit for verdict in verdicts)
    telling = sum(verdict.changes for verdict in verdicts)
    print(f"{len(verdicts)} cases: {telling} change their answer, {len(wrong)} wrong, {hits} hit when unchanged")
    assert wrong == {}
    assert min(hits, telling) >= LEAST_SHARE_OF_HITS * len(verdicts)


def test_generated_programs(quick_verdicts):
    assert_right_and_mostly_hits([quick_verdicts[generated_case(seed).name] for seed in range(QUICK_SIZE)])


@pytest.mark.sweep
def test_thousands_of_generated_programs(tmp_path):
    cases = [generated_case(seed) for seed in range(SWEEP_SIZE)]
    batches = [cases[start : start + BATCH_SIZE] for start in range(0, SWEEP_SIZE, BATCH_SIZE)]
    assert_right_and_mostly_hits(judge(batches, tmp_path))
