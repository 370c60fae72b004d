"""What the rig cannot serve, on SGLang's own classes: see own_classes.py."""

import subprocess

from tests.real_sglang.servers import RIG, environment
from tests.real_vllm.rig import PATIENCE, importable_from_checkout


def test_other_pools_the_graph_after_verification_and_flexkv(tmp_path):
    command = [RIG.program("python"), *importable_from_checkout("tests.real_sglang.own_classes")]
    variables = RIG.environment(tmp_path, **environment(tmp_path))
    done = subprocess.run(
        command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr[-3000:]
