"""Keeps every test away from the user's own cache, credentials and Inductor folder."""

import logging
import os

import pytest
import torch
from torch._dynamo.utils import counters

from graphpickle.cache.graph_cache import GraphCache


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch, caplog):
    for name in [name for name in os.environ if name.startswith(("GRAPHPICKLE_CACHE", "AWS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GRAPHPICKLE_CACHE_CHECK_GUARDS", "1")  # Dynamo's own guards judge the cache's.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    caplog.set_level(logging.DEBUG, logger="graphpickle.cache")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def cache(folder):
    return GraphCache(folder)


@pytest.fixture
def restart(folder):
    """Opens the cache as a new process would: Dynamo has forgotten everything."""

    def restart(on_miss="build", **arguments):
        torch.compiler.reset()
        counters.clear()
        return GraphCache(folder, on_miss=on_miss, **arguments)

    return restart


def counts(cache):
    stats = cache.stats()
    return stats.hits, stats.misses


@pytest.fixture
def warnings_logged(caplog):
    def messages():
        ours = [record for record in caplog.records if record.name == "graphpickle.cache"]
        return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]

    return messages
