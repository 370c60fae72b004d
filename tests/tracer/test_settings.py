import dataclasses
from pathlib import Path

import pytest

from tokensan.tracer.policies import Policy
from tokensan.tracer.settings import OPTIONS, Settings, SettingsError, read_settings


def test_each_run_gets_a_new_absolute_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = read_settings({}), read_settings({"TOKENSAN_TRACE_DIR": ""})
    assert first.trace_dir == tmp_path / "tokensan-traces" / first.run_id
    assert first.trace_dir.parent == second.trace_dir.parent
    assert first.trace_dir != second.trace_dir


def test_the_defaults_are_private_and_guard():
    config = read_settings({})
    assert (config.policy, config.logits, config.record_ids) == (Policy.DROP, True, False)
    assert (config.metrics_port, config.metrics_host) == (None, "127.0.0.1")


def test_case_and_spaces_do_not_matter():
    config = read_settings({"TOKENSAN_POLICY": " Clamp\n", "TOKENSAN_LOGITS": " OFF"})
    assert (config.policy, config.logits) == (Policy.CLAMP, False)


def test_a_flag_wins_even_over_a_bad_variable():
    assert read_settings({"TOKENSAN_POLICY": "nonsense"}, {"policy": "trace"}).policy == "trace"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("POLICY", "dorp", "drop, clamp, assert, trace"),
        ("STRICT", "maybe", "on, 0, false"),
        ("BACKEND", "cuda", "auto, torch, triton"),
        ("BREAKER", "-1", "0 for off"),
        ("BREAKER", "1.5", "0 for off"),
        ("METRICS_PORT", "65536", "1 to 65535"),
        ("METRICS_HOST", "a b", "host name"),
        ("TRACE_MAX_MB", "nan", "megabytes"),
        ("TRACE_MAX_MB", "inf", "megabytes"),
        ("RUN_ID", "../up", "letters"),
    ],
)
def test_a_bad_value_is_named_with_the_valid_ones(name, text, expected):
    with pytest.raises(SettingsError, match=f"TOKENSAN_{name} is .*expected .*{expected}"):
        read_settings({f"TOKENSAN_{name}": text})


def test_a_child_reads_back_the_same_settings():
    config = Settings(Policy.TRACE, Path("/a b"), 0.5, True, False, True, "torch", 3, 9, "::1")
    assert read_settings(config.variables()) == config


def test_every_setting_has_an_option_and_is_documented():
    assert {option.name for option in OPTIONS} == {f.name for f in dataclasses.fields(Settings)}
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    for option in OPTIONS:
        assert f"| `{option.variable}` | `{option.flag}" in page
