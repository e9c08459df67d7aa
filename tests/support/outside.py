"""Programs and public data that tests need but the virtual environment does not hold."""

import itertools
import os
import random
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
TOOLS = REPOSITORY / ".tools"  # .ci/run installs programs here


def program(name):
    """The path of a system program. The test skips without it."""
    folders = [*map(str, sorted(TOOLS.glob("*/bin"))), os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(folders)) or pytest.skip(f"{name} is not installed")


def public_data(relative):
    """A path in the public test data beside the checkout. The test skips without it."""
    path = REPOSITORY.parent / "shared" / "data" / relative
    return path if path.exists() else pytest.skip(f"the public data file {relative} is absent")


def _own_ports():
    """Below the ports that the system gives to any new connection, and apart from other workers' ports."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(20_000 + worker, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))))
    random.Random().shuffle(ports)  # two runs may share a machine
    return itertools.cycle(ports)


_PORTS = _own_ports()


def free_port():
    """A port that stays free until a server gets round to binding it."""
    for port in itertools.islice(_PORTS, 1000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port on loopback is free")


def wait_until(condition, what, timeout=90):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value
