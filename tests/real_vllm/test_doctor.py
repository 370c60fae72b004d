import subprocess

import pytest

from tests.real_vllm.rig import PATIENCE, Rig


@pytest.mark.parametrize(
    ("version", "runners"),
    [pytest.param("0.17.1", ["V1", "V2"], marks=pytest.mark.wide), ("0.36.0", ["V2"])],
    ids=["0.17.1", "0.36.0"],
)
def test_doctor_finds_the_runners_and_every_probe_attachable(tmp_path, version, runners):
    rig = Rig(version)
    # Without the rig's platform: doctor needs no device at all.
    environment = rig.environment(tmp_path) | {"VLLM_PLUGINS": ""}
    command = [rig.program("tokensan"), "doctor", "--check"]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert [each for each in ("V1", "V2") if f"vLLM's {each} runner\n" in result.stdout] == runners
    assert version in result.stdout
