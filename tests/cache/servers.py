"""Real servers on loopback, started for the tests."""

import contextlib
import json
import shutil
import socket
import subprocess
import threading
import time

import pytest

PASSWORD = "p@ss/w0rd-of-redis"
S3_SECRET = "dummy-s3-secret"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH; scripts/install_test_servers.sh installs it")


class Server:
    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        with open(self.folder / "server.log", "ab") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while True:
            try:
                return self.probe()
            except Exception:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    self.stop()
                    pytest.fail((self.folder / "server.log").read_text()[-3000:])
                time.sleep(0.1)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Redis(Server):
    def __init__(self, folder, *settings):
        redis = pytest.importorskip("redis")
        self.folder, [self.port] = folder, free_ports(1)
        self.command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.command += ["--requirepass", PASSWORD, *settings]
        self.url, self.options = f"redis://:p%40ss%2Fw0rd-of-redis@127.0.0.1:{self.port}/0", None
        self.client = redis.Redis("127.0.0.1", self.port, password=PASSWORD)

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()

    def contents(self):
        return {key.decode(): self.client.get(key) for key in self.client.scan_iter()}

    def store(self, key, data):
        self.client.set(key, data)

    def store_foreign(self):
        self.store("somebody else's", b"data")

    def empty(self):
        self.client.flushall()


@contextlib.contextmanager
def redis_cluster(folder):
    """Yields three nodes that share the slots."""
    with contextlib.ExitStack() as stack:
        nodes = []
        for number, slots in enumerate([(0, 5000), (5001, 11000), (11001, 16383)]):
            [bus] = free_ports(1)
            settings = [
                "--cluster-enabled",
                "yes",
                "--cluster-port",
                str(bus),
                "--cluster-config-file",
                f"{number}.conf",
            ]
            node = stack.enter_context(Redis(folder, *settings))
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other in nodes:
                other.client.execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
            nodes.append(node)
        wait_until(lambda: all("cluster_state:ok" in str(n.client.execute_command("CLUSTER", "INFO")) for n in nodes))
        yield nodes


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class SlowLink:
    """A port on loopback that leads to another. Each connection carries `rate` bytes a second, each way."""

    def __init__(self, port, rate):
        self.rate, self.uploaded, self._target = rate, [], port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._target))
                for route in [(near, far, self.uploaded), (far, near, [])]:
                    threading.Thread(target=self._carry, args=route, daemon=True).start()

    def _carry(self, source, target, sizes):
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                sizes.append(len(data))
                time.sleep(len(data) / self.rate)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


class S3(Server):
    ROLES = (("dummy", "Admin Read Write List"), ("reader", "Read List"), ("unlisting", "Read Write"))

    def __init__(self, folder):
        s3fs = pytest.importorskip("s3fs")
        self.folder, ports = folder, free_ports(8)
        identities = [
            {"name": role, "credentials": [{"accessKey": role, "secretKey": S3_SECRET}], "actions": actions.split()}
            for role, actions in self.ROLES
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self.command = [program("weed"), "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        self.command += ["-s3.ip.bind=127.0.0.1", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"]
        self.command += ["-master.peers=none", "-master.volumeSizeLimitMB=16", "-volume.max=32"]
        self.command += ["-volume.minFreeSpace=0"]
        flags = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self.command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
        self.url = "s3://graphs/fleet"
        self.options = {"endpoint_url": f"http://127.0.0.1:{ports[0]}", "key": "dummy", "secret": S3_SECRET}
        self.options["client_kwargs"] = {"region_name": "us-east-1"}
        self.client, self.port = s3fs.S3FileSystem(**self.options, use_listings_cache=False), ports[0]

    def probe(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        self.client.makedirs("graphs", exist_ok=True)
        self.store_foreign()

    def contents(self):
        return {path: self.client.cat_file(path) for path in self.client.find("graphs/fleet")}

    def store(self, key, data):
        self.client.pipe_file(key, data)

    def store_foreign(self):
        self.store("graphs/fleet/somebody else's", b"data")

    def empty(self):
        for path in self.client.find("graphs/fleet"):
            self.client.rm_file(path)
