"""A real redis-server on a loopback port."""

import shutil
import signal
import subprocess
import time

import pytest
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness.processes import free_port

PASSWORD = "test-only-secret"


class RedisServer:
    """Keeps its port and its data through `kill` and `start`."""

    def __init__(self, folder, dump=None):
        """With `dump`, it starts from that RDB file."""
        self._dump = dump
        self.port = free_port()
        self.folder = folder
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = Redis.from_url(self.url, retry=Retry(NoBackoff(), 0))

    def __enter__(self):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed")
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, *, empty=False):
        if empty:
            shutil.rmtree(self.folder)
        self.folder.mkdir(exist_ok=True)
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", PASSWORD, "--appendonly", "yes"]
        if self._dump:
            shutil.copy(self._dump, self.folder / "dump.rdb")
            options[-1] = "no"  # Or it would not read the file.
        self.process = subprocess.Popen(["redis-server", *options, "--save", "", "--logfile", "log"], cwd=self.folder)
        deadline = time.monotonic() + 30
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                pytest.fail(f"redis-server did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.01)

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        try:
            return self.client.ping()
        except RedisError:
            return False


@pytest.fixture
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
