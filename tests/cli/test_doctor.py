from tests.support.wrapped import TOKENSAN, finish, install_adapter
from tokensan.probes.adapters.vllm.adapter import PARTS
from tokensan.probes.attaching.targets import TARGETS


def line(result, name):
    (found,) = [each for each in result.stdout.splitlines() if each.startswith(f"  {name}  ")]
    return found.removeprefix(f"  {name}").strip()


def test_a_sound_installation_has_no_problem_and_is_left_as_it_was(tmp_path):
    result = finish([*TOKENSAN, "doctor", "--check"], tmp_path, TOKENSAN_POLICY="Clamp")
    assert (result.returncode, result.stderr) == (0, "")
    assert line(result, "policy") == "clamp"
    assert f"  {'torch':<26} attaches" in result.stdout
    assert "tokensan-traces: writable" in line(result, "trace folder")
    assert list(tmp_path.iterdir()) == []


def test_each_problem_is_named_and_fails_the_check(tmp_path):
    install_adapter(tmp_path, "colorsys", "def attach(module): module.no_such_function")
    (tmp_path / "file").touch()
    variables = {"PYTHONPATH": tmp_path, "TOKENSAN_TRACE_DIR": tmp_path / "file" / "traces"}
    result = finish([*TOKENSAN, "doctor", "--check"], tmp_path, **variables)
    assert result.returncode == 1
    assert line(result, "colorsys").startswith("does not attach: AttributeError")
    assert "not writable (Not a directory)" in line(result, "trace folder")
    assert result.stdout.endswith("2 problems found\n")


def test_every_module_that_a_vllm_probe_is_meant_for_is_watched():
    assert {probe.module for probes in PARTS.values() for probe in probes} <= TARGETS.keys()
