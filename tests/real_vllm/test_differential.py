"""The four promises under default settings: deployments x features x faults x neighbours."""

import pytest

from tests.real_vllm import checks
from tests.real_vllm.differential import Differential, engine_options
from tests.real_vllm.differential_rows import DEPLOYMENTS
from tests.real_vllm.rig import NEWEST


def case(name, seed=0, wide=False):
    return pytest.param(name, seed, id=f"{name}, seed {seed}", marks=[pytest.mark.wide] * wide)


@pytest.fixture
def deploy(start):
    def start_engine(deployment, policy=None, **options):
        runner = deployment.runner or NEWEST
        return start(runner, policy, **engine_options(deployment), **options)

    return start_engine


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("name", "seed"), [case(name) for name in DEPLOYMENTS])
def test_the_promises_hold(deploy, name, seed):
    deployment = DEPLOYMENTS[name]
    test = Differential(deployment, deploy(deployment), f"{name} {seed}")
    engine = deploy(deployment, "drop")
    broken = test.run(engine, test.pairs())
    broken += test.untruths(engine)
    assert not broken, "\n".join(map(str, broken))
    checks.assert_guard_is_sound(engine.trace)
    assert test.clean_traffic(engine) > 0
