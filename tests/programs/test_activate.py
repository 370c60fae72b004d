"""The guard in a running process: `activate`, notebooks, and the pytest fixture."""

import math
import os
import sys

import pytest
import torch

from tests.support import engine as built_in
from tests.support import wrapped
from tokensan.probes import InvalidTokenError, activate, check_ids, check_logits, inject

EMBED = torch.nn.Embedding(4, 1)


def patched():
    functions = (torch.embedding, torch.nn.functional.cross_entropy, sys.excepthook)
    return (*functions, dict(os.environ))


def test_the_block_is_guarded_and_leaves_nothing_behind(tmp_path):
    before = patched()
    for _ in range(2):
        with activate("drop", tmp_path) as guard, pytest.raises(InvalidTokenError) as caught:
            EMBED(torch.tensor([1, 9]))
        assert "row 1" in caught.value.report and caught.value.report in str(caught.value)
        assert [each["value"] for each in guard.incidents] == [9]
        assert patched() == before
    with pytest.raises(IndexError, match="index out of range in self"):
        EMBED(torch.tensor([9]))


def test_a_block_inside_another_has_its_own_policy_and_trace(tmp_path):
    with activate("drop", tmp_path / "outer") as outer:
        with activate("clamp", tmp_path / "inner") as inner:
            EMBED(torch.tensor([8]))
        with pytest.raises(InvalidTokenError):
            EMBED(torch.tensor([9]))
    assert [[each["value"] for each in run.incidents] for run in (inner, outer)] == [[8], [9]]


@pytest.mark.parametrize(
    ("settings", "message"), [({"policy": "dorp"}, "one of drop"), ({"colour": 1}, "no setting")]
)
def test_a_bad_setting_changes_nothing(settings, message):
    before = patched()
    with pytest.raises((TypeError, ValueError), match=message):
        activate(**settings)
    assert patched() == before


def test_a_notebook_shows_the_report_under_the_cell(tmp_path):
    cells = ["import torch, tokensan.probes as p; _ = p.activate()", "x = torch.ones(2, 3)"]
    cells.append("x.gather(1, torch.tensor([[0], [3]]))")
    shell = "from IPython import InteractiveShell as Shell\n"
    shell += f"for cell in {cells!r}: Shell.instance().run_cell(cell, store_history=True)"
    done = wrapped.finish(wrapped.python(shell), tmp_path, IPYTHONDIR=tmp_path)
    assert "row 1, column 0 of the argument index" in done.stdout
    assert '"event"' not in done.stderr


@pytest.mark.parametrize(
    ("value", "cause"),
    [("nan", "nan_logits"), ("inf", "nan_logits"), ("-inf", "all_masked_logits")],
)
def test_check_logits_fails_the_request_of_a_broken_row(tokensan, value, cause):
    logits, names = torch.tensor([[1.0, -math.inf], [2.0, 3.0]]), ["a", "b"]
    assert check_logits(logits, site="head", request_ids=names).logits is logits
    with tokensan.inject("head", value, request="b"):
        safe, failed = check_logits(logits, site="head", request_ids=names)
    assert (safe.tolist(), list(failed)) == ([[1, -math.inf], [0, 0]], ["b"])
    assert logits[1].tolist() == [2, 3]
    assert [(each["request_id"], each["cause"]) for each in tokensan.incidents] == [("b", cause)]


@pytest.mark.tokensan("trace")
def test_the_fixtures_policy_comes_from_a_marker_and_can_be_switched(tokensan):
    assert check_ids(torch.tensor([7]), 4, site="mine").ids.tolist() == [7]
    tokensan.set_policy("clamp")
    assert check_ids(torch.tensor([7]), 4, site="mine").ids.tolist() == [3]


def test_an_injection_that_meets_no_check_fails_the_test():
    with pytest.raises(AssertionError, match="nothing was planted"), inject("nowhere", 1):
        check_ids(torch.tensor([1]), 4, site="mine")


@pytest.mark.parametrize(
    ("site", "value"), [("model_inputs", -1), ("sampler_output", 1000), ("logits", "nan")]
)
def test_a_fault_is_injected_into_an_engine_for_one_request_and_step(
    tokensan, tmp_path, site, value
):
    built_in.write_tiny_model(tmp_path)
    engine = built_in.new_engine(tmp_path)
    with tokensan.inject(site, value, request="r1", step=3):
        first, second = built_in.generate(engine, built_in.BYSTANDER, built_in.BYSTANDER)
    assert first.finish_reason == "length"
    assert second.finish_reason == ("length" if site == "logits" else "error")  # a NaN is healed
    (incident,) = tokensan.incidents
    assert (incident["request_id"], incident["hops"][0]["step"]) == ("r1", 3)


def test_the_plugin_imports_nothing_until_a_test_asks(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        "import sys\n"
        "def test_first(): assert not {'torch', 'structlog'} & sys.modules.keys()\n"
        "def test_second(tokensan): assert tokensan.incidents == []\n"
    )
    done = wrapped.finish([sys.executable, "-m", "pytest", "-p", "no:hypothesispytest"], tmp_path)
    assert "2 passed" in done.stdout
