import pytest

from tests.support.wrapped import TOKENSAN, finish, install_adapter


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


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [pytest.param("0.36.0+cu129", True, marks=pytest.mark.wide), ("0.99.0", False)],
)
def test_an_engine_version_that_is_not_tested_is_named(tmp_path, version, is_tested):
    (tmp_path / "vllm-0.dist-info").mkdir()
    (tmp_path / "vllm-0.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    result = finish([*TOKENSAN, "doctor"], tmp_path, PYTHONPATH=tmp_path)
    assert ("has not been tested with vllm" not in result.stdout) == is_tested
    assert f"  {'vllm':<26} {version}" in result.stdout


def test_each_problem_is_named_and_fails_the_check(tmp_path):
    install_adapter(tmp_path, "colorsys", "def attach(module): module.no_such_function")
    (tmp_path / "file").touch()
    variables = {"PYTHONPATH": tmp_path, "TOKENSAN_TRACE_DIR": tmp_path / "file" / "traces"}
    result = finish([*TOKENSAN, "doctor", "--check"], tmp_path, **variables)
    assert result.returncode == 1
    assert line(result, "colorsys").startswith("does not attach: AttributeError")
    assert "not writable (Not a directory)" in line(result, "trace folder")
    assert result.stdout.endswith("2 problems found\n")


AS_ADAPTER = "attach = Adapter('theirs', PROBES)"
AS_FUNCTION = "def attach(module): Adapter('theirs', PROBES)(module)"
MISSPELT = ("'colorsys', 'rgb_to_hvs'", "colorsys has no function rgb_to_hvs")
OTHER_PROBES = [
    ("'colorsys', 'rgb_to_hsv'", None),
    ("'coloursys', 'rgb_to_hsv'", "coloursys is not imported"),
    ("'colorsys', 'rgb_to_hsv', needs=('ONE_FIFTH',)", "colorsys has no ONE_FIFTH"),
]


@pytest.mark.parametrize(
    ("attach", "probe", "problem"),
    [
        (AS_FUNCTION, *MISSPELT),
        (AS_ADAPTER, *OTHER_PROBES[0]),
        *(
            pytest.param(AS_ADAPTER, *each, marks=pytest.mark.wide)
            for each in [MISSPELT, *OTHER_PROBES[1:]]
        ),
        *(pytest.param(AS_FUNCTION, *each, marks=pytest.mark.wide) for each in OTHER_PROBES),
    ],
)
def test_a_misspelt_probe_of_another_package_fails_the_check(tmp_path, attach, probe, problem):
    source = "from tokensan.probes import Adapter, Probe\n"
    install_adapter(tmp_path, "colorsys", f"{source}PROBES = [Probe('mine', {probe})]\n{attach}")
    result = finish([*TOKENSAN, "doctor", "--check"], tmp_path, PYTHONPATH=tmp_path)
    expected = f"does not attach: mine: {problem}" if problem else "attaches"
    assert (result.returncode, line(result, "colorsys")) == (bool(problem), expected)
