"""The device path's start-up trial, its fallback, the audit of sites, and the relay's thread."""

import gc
import math
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

from tests.support.bare_guard import INPUTS, TOKENS, BareGuard, V, configured
from tokensan.kernels.guard import programs
from tokensan.kernels.guard.interface import Rows
from tokensan.kernels.guard.triton_kernels import TritonKernels
from tokensan.probes import Stage
from tokensan.probes.attaching.own_errors import EngineStopped
from tokensan.probes.guard.workers import device, relay
from tokensan.tracer.policies import Policy
from tokensan.tracer.records import Event

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["triton"])
def bare(request, tmp_path):
    with configured(tmp_path, backend=request.param):
        yield BareGuard(tmp_path, DEVICE)


def owners(verdicts):
    return [(each.request_id, each.action) for each in verdicts]


class TestTrialAtStartUp:
    @pytest.fixture(autouse=True)
    def _blind_kernel(self, monkeypatch):
        monkeypatch.setattr(TritonKernels, "scan_logits", lambda *args, **kwargs: None)
        device._first_failure.cache_clear()
        yield
        device._first_failure.cache_clear()

    def nan_row(self, folder):
        with configured(folder, backend="triton"):
            bare = BareGuard(folder, DEVICE)
            step = bare.begin(["a"])
            step.scan_logits(bare.tensor([[math.nan]], torch.float32))
            bare.sample(step, [[1]])
            return owners(bare.collect(step)), bare.records(Event.PROBES)

    def test_control_without_it_a_fault_passes_in_silence(self, tmp_path, monkeypatch):
        monkeypatch.setattr(device.Device, "warm_up", lambda *args: None)
        assert self.nan_row(tmp_path) == ([], [])

    def test_it_names_the_kernel_and_the_twin_takes_over(self, tmp_path):
        verdicts, (report,) = self.nan_row(tmp_path)
        assert verdicts == [("a", "failed")]
        why = report["missing"]["Triton kernels"]
        assert "scan_logits, float32, aligned: its finding did not reach the host" in why

    def test_it_stops_the_engine_in_strict_mode(self, tmp_path):
        with configured(tmp_path, backend="triton", strict=1), pytest.raises(EngineStopped):
            BareGuard(tmp_path, DEVICE)


class TestFallback:
    def capture_lookup(self, bare, ids, monkeypatch):
        """Like a real graph, the replay keeps none of the launch's other tensors alive."""
        kernel, launches = programs.check_lookup, {}

        class Recorder:
            def __getitem__(self, grid):
                return lambda *args: launches.update({grid: list(map(weak, args))})

        def weak(value):
            return weakref.ref(value) if isinstance(value, torch.Tensor) else lambda: value

        with monkeypatch.context() as patch:
            patch.setattr(programs, "check_lookup", Recorder())
            safe = bare.guard.dummy.check_lookup(TOKENS, ids, V)
        ((grid, arguments),) = launches.items()

        def replay():
            gc.collect()
            alive = [argument() for argument in arguments]
            assert all(each is not None for each in alive), "the graph reads freed memory"
            kernel[grid](*alive)
            return safe.tolist()

        return replay

    def test_a_graph_captured_before_it_follows_each_later_step(self, bare, monkeypatch):
        ids = bare.tensor([1, 1, 1])
        replay = self.capture_lookup(bare, ids, monkeypatch)
        monkeypatch.setattr(programs, "check_ids", None)
        for policy, ends, verdict, safe in [
            (Policy.DROP, [1, 3], ("b", "failed"), 0),
            (Policy.CLAMP, [2, 3], ("a", "clamped"), V - 1),
        ]:
            step = bare.begin(["a", "b"], policy)
            step.check_inputs(INPUTS, ids.fill_(1), V, Rows(bare.tensor(ends)))
            ids[1] = V
            assert replay() == [1, safe, 1]
            assert owners(bare.collect(step)) == [verdict]
        assert len(bare.records(Event.PROBE_ERROR)) == 1

    def test_logits_that_were_scanned_before_it_still_count(self, bare, monkeypatch):
        step = bare.begin(["a", "b"])
        step.scan_logits(bare.tensor([[0.0], [math.nan]], torch.float32))
        monkeypatch.setattr(programs, "check_sampled", None)
        bare.sample(step, [[1], [1]])
        assert owners(bare.collect(step)) == [("b", "failed")]


@pytest.mark.parametrize("bare", ["torch", "triton"], indirect=True)
class TestDraftersLookups:
    """The target's batch has three ids of request a, and one of b."""

    def verdicts(self, bare, ids, prepare):
        step = bare.begin(["a", "b"])
        step.check_inputs(INPUTS, bare.tensor([1] * 4), V, Rows(bare.tensor([3, 4])))
        prepare(step)
        step.check_lookup(TOKENS, bare.tensor(ids), V)
        return owners(bare.collect(bare.begin(["a", "b"])))

    def test_control_read_as_the_targets_they_fail_the_wrong_request(self, bare):
        assert self.verdicts(bare, [1, 1, V, 1], lambda step: None) == [("a", "failed")]

    def test_with_no_layout_of_their_own_they_name_no_request(self, bare):
        verdicts = self.verdicts(bare, [1, 1, V, 1], lambda step: step.begin_drafter(bare.device))
        assert verdicts == [(None, "substituted")]

    def test_a_padded_later_pass_has_one_id_for_each_request(self, bare):
        def later_pass(step):
            step.begin_drafter(bare.device, decoding=True)

        assert self.verdicts(bare, [1, V, -7, -7], later_pass) == [("b", "substituted")]


@pytest.mark.parametrize("bare", ["torch", "triton"], indirect=True)
@pytest.mark.parametrize(("embeds", "missing"), [(True, []), (False, [Stage.EMBEDDING])])
def test_the_audit_reports_once_the_sites_that_decode_steps_pass_by(bare, embeds, missing):
    ids = bare.tensor([1])
    for number in range(1, 13):
        is_decode = number > 2
        step = bare.begin(["a"], is_decode=is_decode)
        step.expect([Stage.INPUTS, Stage.EMBEDDING])
        step.check_inputs(INPUTS, ids, V, Rows())
        if embeds or not is_decode:
            step.check_lookup(TOKENS, ids, V)
        bare.collect(step)
    reported = [name for each in bare.records(Event.PROBES) for name in each["missing"]]
    assert (reported, bare.guard.stages.is_open) == (missing, False)
    assert bare.guard.stages.proven == {Stage.INPUTS, Stage.EMBEDDING} - set(missing)


def test_the_relay_waits_on_its_own_gpu(monkeypatch):
    """CUDA is a stand-in here. As in the real one, each new thread starts on GPU 0."""
    current, waits, sent = threading.local(), [], threading.Event()
    event = SimpleNamespace(
        record=lambda: None, synchronize=lambda: waits.append(getattr(current, "index", 0))
    )
    monkeypatch.setattr(torch.cuda, "Event", lambda blocking: event)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(current, "index", gpu.index))
    thread = relay.Relay(
        "unused", torch.device("cuda:3"), lambda *_, **__: sent.set(), is_late=True
    )
    thread.send_when_done(None, forward_only=False)
    assert sent.wait(60)
    assert waits == [3]
