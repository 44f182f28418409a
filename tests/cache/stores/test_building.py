"""One builds while the rest wait: locks in a folder, and leases in Redis. Nobody waits for ever."""

import concurrent.futures
import contextlib
import errno
import fcntl
import threading
import time

import pytest

from graphpickle.cache.stores import leases
from graphpickle.cache.stores import store as stores
from graphpickle.cache.stores.folder import Folder
from graphpickle.cache.stores.shared import SharedStore
from graphpickle.cache.stores.store import Store
from tests.cache.servers import wait_until
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

NAME = "a" * 64

PRELUDE = """
import fcntl, os, random, signal, sys, threading, time
from pathlib import Path
from graphpickle.cache.stores import leases
from graphpickle.cache.stores.folder import Folder
from graphpickle.cache.stores.shared import SharedStore
from graphpickle.cache.stores.store import Store

leases.LEASE_SECONDS = 2
folder = Path(sys.argv[1])
store = Store(Folder(folder, 1 << 20), SharedStore(sys.argv[2], 30, {}) if sys.argv[2:] else None, None, None)

def is_locked(name):
    with open(folder / f"{name}.lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
"""


@pytest.fixture
def store_of(tmp_path):
    def store_of(folder, server=None):
        return Store(Folder(tmp_path / folder, 1 << 20), server and SharedStore(server.url, 30, {}), None, None)

    return store_of


@pytest.fixture
def in_thread():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool.submit


def pass_through(store, *arguments, **keywords):
    with store.building(NAME, *arguments, **keywords):
        return True


def holders(server):
    return [token for key, token in server.contents().items() if ":lease:" in key]


def has_waiter(server):
    return server.client.info("commandstats")["cmdstat_set"]["calls"] > 6


def test_one_machine_builds_while_the_rest_wait(redis_server, machine_of, in_thread, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 2)
    builds = []

    def build():
        builds.append(1)
        time.sleep(3)  # longer than a lease that is not renewed
        return "built"

    machine_of(redis_server).put("imports", 0)
    results = [in_thread(machine_of(redis_server).get_or_create, "key", build) for _ in range(5)]
    assert [result.result(60) for result in results] == ["built"] * 5
    assert builds == [1]
    assert len(redis_server.contents()) == 2


@pytest.mark.parametrize("fails", [False, True])
def test_waiters_go_on_together_unless_the_build_failed(fails, redis_server, store_of, in_thread):
    inside, leave = [], threading.Event()

    def wait(number):
        with store_of(f"waiter {number}", redis_server).building(NAME):
            inside.append(number)
            leave.wait(60)

    with contextlib.suppress(KeyboardInterrupt), store_of("builder", redis_server).building(NAME):
        for number in range(3):
            in_thread(wait, number)
        wait_until(lambda: redis_server.client.info("commandstats")["cmdstat_set"]["calls"] > 30)
        assert inside == []
        if fails:
            raise KeyboardInterrupt
    wait_until(lambda: len(inside) >= (1 if fails else 3))
    time.sleep(0.5)
    assert (len(inside), len(holders(redis_server))) == ((1, 1) if fails else (3, 0))
    leave.set()


def test_a_dead_builders_lease_runs_out(redis_server, store_of, tmp_path, in_thread):
    run_python(PRELUDE + f"with store.building({NAME!r}): os._exit(0)", tmp_path / "dead", redis_server.url)
    [dead] = holders(redis_server)

    def take_over():
        with store_of("next", redis_server).building(NAME):
            return holders(redis_server)

    assert in_thread(take_over).result(60) not in ([], [dead])


@pytest.mark.parametrize("patience", [0, 0.2, None])
@pytest.mark.parametrize("other_folder", ["first", "second"])
def test_patience_bounds_the_wait(patience, other_folder, redis_server, store_of, in_thread, monkeypatch):
    first, second = store_of("first", redis_server), store_of(other_folder, redis_server)
    with first.building(NAME):
        monkeypatch.setattr(stores, "DEFAULT_PATIENCE_SECONDS", 0.2)
        before = holders(redis_server)
        assert in_thread(pass_through, second, patience).result(60)
        assert holders(redis_server) == before != []
        assert (first.folder.path / f"{NAME}.lock").exists()


def test_an_outage_ends_the_wait(redis_server, store_of, in_thread):
    with store_of("first", redis_server).building(NAME):
        waiter = in_thread(pass_through, store_of("second", redis_server))
        wait_until(lambda: has_waiter(redis_server))
        assert not waiter.done()
        redis_server.stop()
        assert waiter.result(60)


def test_a_build_may_nest_in_itself(redis_server, store_of, in_thread):
    def nest():
        with store_of("first", redis_server).building(NAME):
            return [pass_through(store_of(folder, redis_server)) for folder in ("first", "second")]

    assert in_thread(nest).result(60) == [True, True]
    assert redis_server.contents() == {}


def test_nobody_waits_for_what_will_not_be_shared(redis_server, store_of):
    with store_of("first", redis_server).building(NAME, kind="compiled"):
        assert redis_server.contents() == {}


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(code, cache, monkeypatch, in_thread):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert in_thread(cache.get_or_create, "key", lambda: 1).result(60) == cache.get("key") == 1


def test_clearing_removes_only_the_locks_that_nobody_holds(cache, folder, store_of, in_thread):
    (folder / f"{'b' * 64}.lock").touch()
    with store_of(folder).building(NAME):
        in_thread(cache.clear).result(60)
        assert [file.stem for file in folder.iterdir()] == [NAME]


def test_a_child_does_not_keep_the_lock_of_a_parent_that_dies(folder):
    code = """
if not (parent := os.fork()):
    inside = threading.Event()
    def build():
        with store.building("name"):
            inside.set()
            time.sleep(100)
    threading.Thread(target=build).start()
    inside.wait()
    parent = os.getpid()
    if not os.fork():
        while os.getppid() == parent:
            time.sleep(0.01)
        print(is_locked("name"), flush=True)
    os._exit(0)
os.waitpid(parent, 0)
"""
    assert run_python(PRELUDE + code, folder) == "False\n"


def test_a_child_that_leaves_the_block_frees_nothing_of_its_parents(folder, redis_server):
    code = """
import redis
with store.building("name"):
    if not (child := os.fork()):
        sys.exit()
    os.waitpid(child, 0)
    print(is_locked("name"), redis.Redis.from_url(sys.argv[2]).exists("graphpickle:lease:name"))
"""
    assert run_python(PRELUDE + code, folder, redis_server.url) == "True 1\n"


@pytest.mark.parametrize("has_server", [False, True])
def test_an_interrupt_at_any_moment_leaves_nothing_held(has_server, folder, redis_server):
    code = """
def work():
    with store.building("name", 0):
        store.write("a" * 64, "graph", "", b"", vouch=False)

work()
signal.signal(signal.SIGALRM, signal.default_int_handler)
dice, interrupts, held = random.Random(0), 0, 0
while interrupts < 400:
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-5 + dice.random() * 0.005)
        for _ in range(50):  # Python drops an interrupt that lands in a finalizer.
            work()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        interrupts += 1
    held += is_locked("name") + is_locked("ledger")
print(held, flush=True)
while any(thread.name == "graphpickle-lease" for thread in threading.enumerate() if thread.is_alive()):
    time.sleep(0.1)
"""
    assert run_python(PRELUDE + code, folder, *[redis_server.url][:has_server], timeout=120) == "0\n"
