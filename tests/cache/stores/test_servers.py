"""Servers that refuse some requests, are slow, or are several."""

import http.server
import json
import random
import signal
import threading
import time

import pytest

from graphpickle.cache.graph_cache import GraphCache
from graphpickle.cache.stores import shared
from graphpickle.errors import CacheError
from tests.cache.servers import Redis, SlowLink, redis_cluster, wait_until
from tests.support.processes import run_python

pytestmark = pytest.mark.slow


def noise(size):
    return random.Random(0).randbytes(size)


def as_user(server, rights):
    server.client.execute_command("ACL", "SETUSER", "other", "on", ">word", "~*", *rights.split())
    return f"redis://other:word@127.0.0.1:{server.port}/0"


def tries_of_set(server):
    counts = server.client.info("commandstats").get("cmdstat_set", {})
    return counts.get("calls", 0) + counts.get("rejected_calls", 0)


def through(link, server):
    """The arguments that open `server` over `link`."""
    if isinstance(server, Redis):
        return {"url": server.url.replace(f":{server.port}/", f":{link.port}/")}
    return {"storage_options": {**server.options, "endpoint_url": f"http://127.0.0.1:{link.port}"}}


@pytest.mark.parametrize("cause", ["read-only user", "full", "too few replicas"])
def test_redis_refuses_writes_and_reads_go_on(cause, redis_server, machine_of, warnings_logged):
    writer, url = machine_of(redis_server), None
    for number in range(6):
        writer.put(f"old {number}", number)
    if cause == "read-only user":
        url = as_user(redis_server, "+@read")
    else:
        redis_server.client.config_set("maxmemory" if cause == "full" else "min-replicas-to-write", 1)
    redis_server.client.config_resetstat()
    cache = machine_of(redis_server, url)
    for number in range(3):
        cache.put(f"new {number}", number)
        assert [cache.get(f"old {number}"), cache.get(f"new {number}")] == [number, number]
    assert tries_of_set(redis_server) == 3
    assert cache.get_or_create("built", lambda: 7) == 7
    assert cache.get_or_create("old 5", lambda: None) == 5
    assert sum(entry.shared for entry in cache.entries()) == 6
    [warning] = warnings_logged()
    assert "refused" in warning


def test_the_documented_rights_suffice(redis_server, machine_of, warnings_logged):
    cache = machine_of(redis_server, as_user(redis_server, "+@read +set +del"))
    assert cache.get_or_create("key", lambda: len(redis_server.contents())) == 2  # the lease and its mark
    assert cache.clear() == 1
    assert redis_server.contents() == {} and warnings_logged() == []


def test_writes_go_on_once_redis_has_room(redis_server, machine_of):
    cache = machine_of(redis_server)
    redis_server.client.config_set("maxmemory", 1)
    cache.put("refused", 1)
    redis_server.client.config_set("maxmemory", 0)
    cache.put("taken", 2)
    assert [machine_of(redis_server).get(key) for key in ("refused", "taken")] == [None, 2]


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_value_that_is_too_large_is_sent_once(limit, redis_server, machine_of, warnings_logged):
    redis_server.client.config_set(limit, "1mb")
    machine_of(redis_server).put("old", 1)
    cache = machine_of(redis_server)
    cache.put("small", 2)
    connections = redis_server.client.info("stats")["total_connections_received"]
    cache.put("large", noise(20 << 20))
    assert cache.get("old") == 1
    assert redis_server.client.info("stats")["total_connections_received"] == connections + 1  # Each try costs one.
    assert len(warnings_logged()) == 1


def test_a_redis_that_stalls_writes_still_serves_reads(redis_server, machine_of, warnings_logged, monkeypatch):
    monkeypatch.setattr(shared, "FIRST_PAUSE_SECONDS", 600)
    machine_of(redis_server).put("old", 1)
    cache = machine_of(redis_server, timeout=2)
    redis_server.client.execute_command("CLIENT", "PAUSE", 600_000, "WRITE")
    for number in range(5):
        cache.put(f"new {number}", number)
    assert cache.get("old") == 1
    assert redis_server.client.info("clients")["blocked_clients"] == 1
    assert len(warnings_logged()) == 1


def test_a_restart_of_redis_goes_unnoticed(redis_server, machine_of, warnings_logged):
    cache = machine_of(redis_server)
    cache.put("before", 1)
    redis_server.stop()
    redis_server.start()
    cache.put("after", noise(2 << 20))
    assert len(redis_server.contents()) == 1 and warnings_logged() == []


def test_a_server_without_hello(tmp_path, machine_of, warnings_logged):
    """Redis before 6 lacks the command, and so do some proxies."""
    with Redis(tmp_path, "--rename-command", "HELLO", "") as server:
        machine_of(server).put("key", 1)
        assert machine_of(server).get("key") == 1
    assert warnings_logged() == []


def test_redis_cluster(tmp_path, machine_of, warnings_logged):
    with redis_cluster(tmp_path) as nodes:
        writer, keys = machine_of(nodes[0]), [f"key {number}" for number in range(20)]
        assert [writer.get_or_create(key, lambda key=key: key) for key in keys] == keys
        assert all(node.client.dbsize() for node in nodes)
        reader = machine_of(nodes[1], [as_user(node, "+@read +cluster|slots +command") for node in nodes][1])
        assert [reader.get(key) for key in keys] == keys
        assert sorted(entry.key for entry in machine_of(nodes[2]).entries()) == sorted(keys)
        assert machine_of(nodes[0]).clear() == 20
        assert not any(node.client.dbsize() for node in nodes)
    assert warnings_logged() == []


def test_s3_refuses_writes_and_reads_go_on(s3_server, machine_of, warnings_logged):
    machine_of(s3_server).put("old", 1)
    cache = machine_of(s3_server, storage_options={**s3_server.options, "key": "reader"})
    cache.put("new", 2)
    cache.put("newer", 3)
    assert [cache.get("old"), cache.get("new")] == [1, 2]
    assert len(warnings_logged()) == 1
    with pytest.raises(CacheError, match="rights"):
        cache.clear()


def test_s3_gives_an_entry_of_ordinary_size_in_one_request(s3_server, monkeypatch):
    from graphpickle.cache.stores.servers import objects

    reader, name, requests = objects.ObjectServer(s3_server.url, 60, s3_server.options), "1" * 64, []
    call = type(s3_server.client)._call_s3

    def counted(self, method, *arguments, **keywords):
        requests.append(method)
        return call(self, method, *arguments, **keywords)

    monkeypatch.setattr(type(s3_server.client), "_call_s3", counted)
    monkeypatch.setattr(objects, "_ONE_REQUEST_BYTES", 100)
    for size in (0, 100, 101, 99):
        reader.write(name, noise(size), None)
        requests.clear()
        assert reader.read(name) == noise(size)
    assert requests == ["get_object"]


def test_an_s3_role_that_cannot_list(s3_server, machine_of, warnings_logged):
    options = {**s3_server.options, "key": "unlisting"}
    first, second = [machine_of(s3_server, storage_options=options) for _ in range(2)]
    assert first.get_or_create("key", lambda: 1) == 1
    with pytest.raises(CacheError, match="rights"):
        second.entries()
    assert [second.get("absent"), second.get("key")] == [None, 1]
    assert warnings_logged() == []


@pytest.mark.parametrize(("code", "warnings"), [("AccessDenied", 0), ("InvalidAccessKeyId", 1), ("ExpiredToken", 1)])
def test_amazons_403_for_a_missing_key_is_a_miss(code, warnings, warnings_logged):
    """SeaweedFS answers 404 there, so this server stands in."""
    pytest.importorskip("s3fs")

    class Forbidding(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forbidding) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        options = {"endpoint_url": f"http://127.0.0.1:{mock.server_port}", "key": "dummy", "secret": "dummy-secret"}
        options["client_kwargs"] = {"region_name": "us-east-1"}
        found = GraphCache("s3://graphs/fleet", storage_options=options, timeout=60).get("key")
        mock.shutdown()
    assert found is None and len(warnings_logged()) == warnings


def test_a_large_entry_gets_the_time_that_it_needs(server, machine_of, warnings_logged):
    value = noise(12 << 20)
    with SlowLink(server.port, rate=len(value) / 5) as link:
        writer, reader = [machine_of(server, timeout=3, **through(link, server)) for _ in range(2)]
        writer.put("large", value)
        assert reader.get("large") == value
    assert len(value) < sum(link.uploaded) < 1.1 * len(value)
    assert warnings_logged() == []


def test_a_server_that_freezes_amid_a_large_entry_is_given_up_on(redis_server, machine_of, warnings_logged):
    def freeze():
        wait_until(lambda: "cmdstat_strlen" in redis_server.client.info("commandstats"))
        redis_server.process.send_signal(signal.SIGSTOP)

    with SlowLink(redis_server.port, rate=100_000) as link:
        threading.Thread(target=freeze).start()
        machine_of(redis_server, timeout=1, **through(link, redis_server)).put("large", noise(20 << 20))
    [warning] = warnings_logged()
    assert "no answer in 1 s" in warning


def test_a_write_that_arrives_late_is_not_sent_again(redis_server, machine_of, monkeypatch):
    monkeypatch.setattr(shared, "FIRST_PAUSE_SECONDS", 0)
    cache = machine_of(redis_server, timeout=1)
    redis_server.process.send_signal(signal.SIGSTOP)
    cache.put("key", 1)
    redis_server.process.send_signal(signal.SIGCONT)
    wait_until(redis_server.contents)
    cache.get("absent")
    time.sleep(0.1)
    assert tries_of_set(redis_server) == 1


def test_a_child_forked_amid_requests_uses_the_server(server, tmp_path):
    code = """
        import gc, json, logging, os, signal, sys, threading
        from graphpickle.cache.graph_cache import GraphCache

        logging.basicConfig(stream=sys.stdout)
        def machine(name):
            return GraphCache(sys.argv[1], storage_options=json.loads(sys.argv[2]), local=name, timeout=30)

        cache, stop = machine("first"), threading.Event()
        cache.put("warm", 0)
        def work():
            while not stop.is_set():
                cache.put("busy", 0)
        thread = threading.Thread(target=work)
        thread.start()
        for number in range(3):
            if not (pid := os.fork()):
                signal.alarm(100)
                cache.put(str(number), number)
                gc.collect()
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        thread.join()
        second = machine("second")
        print([second.get(str(number)) for number in range(3)])
    """
    assert run_python(code, server.url, json.dumps(server.options), cwd=tmp_path) == "[0, 1, 2]\n"
