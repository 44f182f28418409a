import itertools

import pytest

from graphpickle.cache.graph_cache import GraphCache
from tests.cache.servers import S3, Redis


@pytest.fixture(scope="package")
def running_s3(tmp_path_factory):
    """One for all the tests, since it is slow to start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = S3(tmp_path_factory.mktemp("server"))
        server.start()
    yield server
    server.stop()


@pytest.fixture
def s3_server(running_s3):
    running_s3.empty()
    return running_s3


@pytest.fixture
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(params=["redis", "s3"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def machine_of(tmp_path):
    """Opens a shared cache as a new machine would: with an empty folder in front."""
    numbers = itertools.count()

    def machine_of(server, url=None, **arguments):
        defaults = {"local": tmp_path / f"machine {next(numbers)}", "storage_options": server.options, "timeout": 60}
        return GraphCache(url or server.url, **{**defaults, **arguments})

    return machine_of


@pytest.fixture
def machine(server, machine_of):
    return lambda **arguments: machine_of(server, **arguments)


def pytest_itemcollected(item):
    if {"server", "redis_server", "s3_server"}.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)
