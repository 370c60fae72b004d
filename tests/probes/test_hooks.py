"""The hook API, its examples, and the rule that a user's code in it cannot stop an engine."""

import sys
from pathlib import Path

import pytest
import torch

from tests.support import wrapped
from tests.support.bare_guard import configured
from tests.support.traces import assemble
from tokensan import probes
from tokensan.probes import InvalidTokenError, add_listener, check_ids, remove_listener

EXAMPLES = Path(__file__).parents[2] / "examples"
V = 10


def check(ids, **options):
    return check_ids(torch.tensor(ids), V, site="my_site", **options)


def test_every_public_name_is_there_and_documented():
    pages = "".join(
        (EXAMPLES.parent / "docs" / page).read_text()
        for page in ("hooks.md", "adding-an-engine.md")
    )
    for name in probes.__all__:
        assert getattr(getattr(probes, name), "__name__", name) == name
        assert name in pages
    assert not hasattr(probes, "no_such_name")


def test_clean_ids_come_back_as_they_are_and_write_nothing(tmp_path):
    ids = torch.tensor([[0, V - 1]])
    with configured(tmp_path):
        checked = check_ids(ids, V, site="my_site", request_ids=["a"])
    assert checked.ids is ids
    assert (checked.failed, wrapped.stored(tmp_path)) == ({}, [])


@pytest.mark.parametrize(
    ("policy", "row", "failed", "outcome"),
    [
        ("drop", [3, 0], ["b"], "request_failed"),
        ("clamp", [3, V - 1], [], "clamped"),
        ("trace", [3, 77], [], "observed"),
    ],
)
def test_a_bad_id_is_its_own_requests_affair(tmp_path, policy, row, failed, outcome):
    ids = torch.tensor([[1, 2], [3, 77]], dtype=torch.int32)
    with configured(tmp_path, policy=policy):
        checked = check_ids(ids, V, site="my_site", request_ids=["a", "b"])
    assert (checked.ids.tolist(), checked.ids.dtype) == ([[1, 2], row], ids.dtype)
    assert list(checked.failed) == failed
    assert ids[1, 1] == 77
    (incident,) = assemble(wrapped.stored(tmp_path))
    found = (incident.request_id, incident.value, incident.origin, incident.outcome)
    assert found == ("b", 77, "my_site", outcome)


@pytest.mark.parametrize(("policy", "request_ids"), [("assert", ["a", "b"]), ("drop", None)])
def test_it_raises_when_asked_to_or_when_there_is_no_request_to_fail(tmp_path, policy, request_ids):
    with configured(tmp_path, policy=policy), pytest.raises(InvalidTokenError) as caught:
        check([1, -1], request_ids=request_ids)
    error = caught.value
    assert (error.value, error.bound, error.site) == (-1, V, "my_site")
    assert error.request_id == (request_ids and "b")
    (hop,) = wrapped.stored(tmp_path, "my_site")
    assert hop["caller"].startswith(__file__)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": [1]}, "not list"),
        ({"ids": torch.ones(1)}, "not torch.float32"),
        ({"bound": 0}, "bound must be 1 or more"),
        ({"site": "my site"}, "letters, digits"),
        ({"site": "run_end"}, "tokensan's own events"),
        ({"request_ids": ["a", "b"]}, "2 request ids"),
    ],
)
def test_misuse_is_named_even_if_the_ids_are_clean(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_ids(**{"ids": torch.tensor([1]), "bound": V, "site": "my_site", **change})


@pytest.mark.parametrize("request_ids", [None, ["a"]])
def test_minus_one_is_no_leaked_placeholder_where_there_is_no_engine(tmp_path, request_ids):
    with configured(tmp_path, policy="trace"):
        check([-1], request_ids=request_ids)
    assert [hop["cause"] for hop in wrapped.stored(tmp_path, "my_site")] == ["unknown"]


def test_an_error_of_its_own_skips_the_check_but_stops_a_strict_run(tmp_path, monkeypatch):
    monkeypatch.setattr("tokensan.probes.pytorch.checks.own_sites.caller", lambda stack: 1 / 0)
    with configured(tmp_path):
        assert check([V]).ids.tolist() == [V]
    with configured(tmp_path, strict=1), pytest.raises(RuntimeError, match="at my_site failed"):
        check([V])


def test_a_listener_can_neither_stop_the_check_nor_mislead_the_next(tmp_path):
    heard = []

    def broken(record):
        record.clear()
        raise KeyError

    with configured(tmp_path, policy="clamp"):
        for listener in (broken, heard.append):
            add_listener(listener)
        try:
            assert check([V]).ids.tolist() == [V - 1]
        finally:
            for listener in (broken, heard.append):
                remove_listener(listener)
        check([V + 1])
    assert [(record["event"], record["value"]) for record in heard] == [("my_site", V)]
    (error,) = wrapped.stored(tmp_path, "probe_error")
    assert (error["probe"], error["error"]) == ("the listener broken", "KeyError")


def test_the_example_of_a_site_runs(tmp_path):
    done = wrapped.finish(wrapped.wrapped([sys.executable, EXAMPLES / "own_site.py"]), tmp_path)
    assert done.stdout.splitlines() == [
        "alert: beta had id 100 at my_sampler",
        "alpha gets token 17",
        "beta fails",
        "gamma gets token 42",
    ]
    assert "request beta" in done.stderr


def test_a_request_id_that_is_used_again_has_a_fault_of_its_own(tmp_path):
    with configured(tmp_path):
        for value in (V, V):
            assert list(check([value], request_ids=["again"]).failed) == ["again"]
    incidents = assemble(wrapped.stored(tmp_path))
    assert [(each.is_notice, len(each.hops)) for each in incidents] == [(False, 1)] * 2
