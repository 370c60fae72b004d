import contextlib
import functools
import json

import pytest

from tests.real_vllm.engines import Engine, ForkServer
from tests.real_vllm.rig import Runner
from tests.support.rigs import RIGS

pytest.register_assert_rewrite("tests.real_vllm.checks")


def pytest_make_parametrize_id(val):
    return str(val) if isinstance(val, Runner) else None


def pytest_collection_modifyitems(items):
    """Leaves to `make test-wide` the tests that repeat another in a further configuration."""
    for item in (each for each in items if each.path.parent.name == "real_vllm"):
        # 0.24.0 and 0.35.0 have the runners of the other two versions, and test_compiled.py runs
        # the interpreted kernels in any case.
        words = ["triton", "independent", "cache_dir", "0.24.0", "0.35.0"]
        if any(word in item.name.partition("[")[2] for word in words):
            item.add_marker("wide")


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    with contextlib.ExitStack() as cleanup:

        @functools.cache
        def get(rig, wrapped):
            if not (RIGS / rig.version / "stamp.json").exists():
                pytest.fail(f"there is no rig for vLLM {rig.version}: `make test-vllm` builds it")
            folder = tmp_path_factory.mktemp(f"{rig.version}-{'wrapped' if wrapped else 'stock'}-")
            return cleanup.enter_context(contextlib.closing(ForkServer(rig, folder, wrapped)))

        yield get


@pytest.fixture
def start(fork_server):
    """`start(runner)` is a stock offline engine, `start(runner, policy)` a guarded one."""
    with contextlib.ExitStack() as cleanup:

        def start_engine(runner, policy=None, /, environment=None, wrapped=True, **options):
            parent = fork_server(runner.rig, bool(policy) and wrapped)
            engine = Engine(parent, policy, runner.environment | (environment or {}), **options)
            return cleanup.enter_context(contextlib.closing(engine))

        yield start_engine


@pytest.fixture(scope="session")
def alone(fork_server):
    """The tokens that a greedy request gets, without its fault, alone on a fresh stock engine."""

    @functools.cache
    def run(runner, body, **options):
        parent = fork_server(runner.rig, False)
        with contextlib.closing(Engine(parent, None, runner.environment, **options)) as engine:
            (sample,) = engine.run(json.loads(body), using="generate")
        return sample.token_ids

    def tokens(runner, request, **options):
        body = {**request, "request_id": "alone"}
        for key in ("vllm_xargs", "stream", "logprobs", "join_at"):
            body.pop(key, None)
        return run(runner, json.dumps(body, sort_keys=True), **options)

    return tokens
