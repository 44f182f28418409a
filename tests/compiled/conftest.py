import warnings

import pytest

import graphpickle
from tests.compiled.models import counting_program


@pytest.fixture(autouse=True)
def without_unexpected_warnings():
    """A test that means to run kernels must not pass on the graph."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", graphpickle.GraphPickleWarning)
        yield


@pytest.fixture(scope="package")
def payload():
    """Of models.Counting, before its first call."""
    return graphpickle.dumps(graphpickle.compile(counting_program()))


def pytest_itemcollected(item):
    """Nearly every test in this folder builds kernels."""
    item.add_marker(pytest.mark.slow)
