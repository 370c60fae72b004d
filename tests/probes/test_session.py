"""A session as an adapter uses it, and misuses it."""

import contextlib
import math
import random
import threading
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.bare_guard import INPUTS, SAMPLED, BareGuard, V, configured
from tests.support.wrapped import stored
from tokensan.kernels.guard.board import MAX_SITES
from tokensan.probes import (
    Event,
    Request,
    Rows,
    Scheduler,
    Session,
    Site,
    add_listener,
    contained,
    remove_listener,
)
from tokensan.probes.attaching.own_errors import AdapterError, EngineStopped
from tokensan.probes.diagnosis import reporter
from tokensan.tracer.write import processors, trace_file


class Jobs(Scheduler):
    def __init__(self, *names):
        self.running, self.failed, self.evicted = set(names), {}, set()

    def is_running(self, name):
        return name in self.running

    def fail(self, name, reason):
        self.running.remove(name)
        self.failed[name] = reason


@pytest.fixture(params=["torch", "triton"])
def folder(request, tmp_path):
    with configured(tmp_path, backend=request.param):
        yield tmp_path


def session_of(jobs, **options):
    return Session("cpu", max_requests=4, vocab_size=V, scheduler=jobs, **options)


def deliver(session):
    with session.delivery():
        pass


CHECKS = {
    Event.MODEL_INPUTS: lambda step, site, ids: step.check_inputs(site, ids, V),
    Event.SAMPLER_OUTPUT: lambda step, site, ids: step.check_sampled(site, ids, V),
    Event.NEXT_TOKEN: lambda step, site, ids: step.check_ids(site, ids, V),
    Event.DRAFT_OUTPUT: lambda step, site, ids: step.check_ids(site, ids, V, Rows(all_drafts=True)),
    Event.ASYNC_OUTPUT: lambda step, site, ids: step.check_host_ids(site, "a", ids[0].tolist(), V),
}


@pytest.mark.parametrize("row", [[V, 1], [1, V]])
@pytest.mark.parametrize("event", CHECKS)
def test_a_sites_name_changes_nothing_but_its_name(folder, event, row):
    def verdict_at(name):
        bare = BareGuard(folder)
        step, ids = bare.begin(["a"], drafts={"a": [0]}), bare.tensor([row])
        CHECKS[event](step, Site(name, "function"), ids)
        (verdict,) = bare.collect(step)
        return verdict._replace(site="", label=verdict.label.cause, id_reuse=0), ids.tolist()

    assert verdict_at("my_own_name") == verdict_at(event) == verdict_at(Event.RECOVERED)


def test_sites_past_the_boards_first_page_keep_their_names(folder):
    jobs = Jobs("a")
    session = session_of(jobs)
    with session.step(["a"]) as step:
        for number in range(70):
            step.check_ids(Site(f"site_{number}", "f"), torch.tensor([V * (number == 69)]), V)
    deliver(session)
    assert "at site_69" in jobs.failed["a"]


def test_a_new_site_at_every_step_is_refused_by_name(tmp_path):
    with configured(tmp_path), session_of(Jobs()).step() as step, pytest.raises(AdapterError):
        for number in range(MAX_SITES):
            step.check_ids(Site(f"site_{number}", "f"), torch.tensor([1]), V)


@pytest.mark.parametrize("check", ["check_ids", "check_sampled"])
def test_flat_ids_after_scanned_logits_are_held_to_those_logits(folder, check):
    jobs = Jobs("a", "b")
    session = session_of(jobs)
    with session.step(["a", "b"]) as step:
        step.scan_logits(torch.tensor([[0.0], [math.nan]]))
        getattr(step, check)(Site("mine", "f"), torch.tensor([1, 1]), V)
    deliver(session)
    assert list(jobs.failed) == ["b"] and "nan_logits" in jobs.failed["b"]


MISTAKES = {
    "not followed by `check_sampled`": lambda step: step.scan_logits(torch.zeros(1, 2)),
    "shape (1, 1, 2)": lambda step: step.scan_logits(torch.zeros(1, 1, 2)),
    "not a tensor of torch.float32": lambda step: step.check_sampled(SAMPLED, torch.ones(1), V),
    "not a list": lambda step: step.check_ids(SAMPLED, [1], V),
    "takes a list": lambda step: step.check_host_ids(SAMPLED, "a", torch.tensor([1]), V),
    "a bound of 1 or more": lambda step: step.check_inputs(INPUTS, torch.tensor([1]), 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_an_adapters_mistake_is_named_and_stops_a_strict_engine(tmp_path, capsys, message):
    def run():
        session = session_of(Jobs("a"), name=message)
        with session.step(["a"]) as step:
            contained(message, MISTAKES[message])(step)
        deliver(session)

    with configured(tmp_path):
        run()
    (error,) = stored(tmp_path)
    assert message in error["message"] and error["message"] in capsys.readouterr().err
    with configured(tmp_path, strict=1), pytest.raises(EngineStopped):
        run()


def test_a_request_is_failed_late_if_the_adapter_forgets_the_delivery(folder):
    jobs = Jobs("a")
    session = session_of(jobs)
    for token in [V] + [1] * 6:
        with session.step(["a"]) as step:
            step.check_sampled(SAMPLED, torch.tensor([token]), V)
    assert list(jobs.failed) == ["a"]
    assert "outside `delivery`" in stored(folder, Event.PROBE_ERROR)[0]["message"]


def test_with_no_scheduler_and_no_stamp_nothing_is_repaired(folder):
    ids = torch.tensor([V])
    with session_of(None).step(["a"]) as step:
        step.check_sampled(SAMPLED, ids, V)
    assert ids.tolist() == [V]


def test_an_error_inside_a_step_is_recorded_with_its_requests(folder):
    with pytest.raises(IndexError), session_of(Jobs("a")).step(["a"]):
        [][0]
    assert stored(folder, Event.CRASH)[0]["request_ids"] == ["a"]


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["clean", "input", "sampled", "nan", "host"]), min_size=1, max_size=4),
    st.integers(0, 2**32),
    st.sampled_from([0.1, 0.5, 0.9]),
)
def test_a_repaired_id_ends_in_its_verdict_whatever_raises(tmp_path_factory, kinds, seed, chance):
    dice, named = random.Random(seed), dict(zip("abcd", kinds, strict=False))

    thread = threading.current_thread()  # the writer's timer would make the seed worthless

    def flaky(function):
        def call(*args, **kwargs):
            fails = threading.current_thread() is thread and dice.random() < chance
            return 1 / 0 if fails else function(*args, **kwargs)

        return call

    def row(kind, bad, good):
        return torch.tensor([bad if each == kind else good for each in kinds])

    jobs = Jobs(*named)
    for method in ("is_running", "fail", "delivered", "evict"):
        setattr(jobs, method, flaky(getattr(jobs, method)))
    prompt = mock.MagicMock(__contains__=flaky(lambda *_: False))
    find = flaky(lambda name: Request(name, prompt, details=flaky(dict)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(configured(tmp_path_factory.mktemp("trace")))
        stack.callback(remove_listener, add_listener(flaky(lambda record: None)))
        for owner, name in [
            (reporter, "emit"),
            (reporter, "hop_records"),
            (processors, "json_line"),
            (trace_file, "append"),
        ]:
            stack.enter_context(mock.patch.object(owner, name, flaky(getattr(owner, name))))
        session = session_of(jobs, find_request=find)
        with session.step(named) as step:
            for name, kind in named.items():
                step.check_host_ids(Site("history", "f"), name, [V if kind == "host" else 1], V)
            step.check_inputs(INPUTS, row("input", V, 1), V)
            step.scan_logits(row("nan", math.nan, 0.0)[:, None])
            step.check_sampled(SAMPLED, row("sampled", V, 1), V)
        for _ in range(200):  # a `fail` that raises is tried again at each delivery
            deliver(session)
            if jobs.running == {name for name in named if named[name] == "clean"}:
                break
    assert set(jobs.failed) == {name for name in named if named[name] != "clean"}
