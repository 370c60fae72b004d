import contextlib

import pytest

from tests.real_sglang.servers import forking
from tests.support.rigs import RIGS


@pytest.fixture(scope="session")
def fork(tmp_path_factory):
    if not (RIGS / "sglang" / "stamp.json").exists():
        pytest.fail("there is no rig for SGLang: `make test-sglang` builds it")
    with forking(tmp_path_factory.mktemp("sglang-")) as start_server:
        yield start_server


@pytest.fixture
def start(fork):
    """`start()` is a stock server, `start(policy)` a guarded one. Both end with the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *args, **kwargs: servers.enter_context(
            contextlib.closing(fork(*args, **kwargs))
        )
