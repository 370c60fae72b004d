"""A NaN in training: controls, policies, the GPU's path, and what a program can notice of us."""

import contextlib
import copy
import functools
import gc
import math
import tempfile
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from tests.programs import specimens, trainings
from tests.programs.training_answers import ANSWERS, assert_answer
from tests.programs.trainings import Net, distance, fit, mlp
from tests.support.host_reads import HostReads
from tokensan.probes import InvalidTokenError, activate
from tokensan.probes.pytorch.context import reading
from tokensan.probes.pytorch.training.tensors import Sums
from tokensan.tracer.read.incidents import Trace
from tokensan.tracer.read.reader import read_records


class Run(NamedTuple):
    result: object
    incidents: list

    def has(self, **answer):
        (incident,) = self.incidents
        assert_answer(incident, answer)


def run(program, policy="drop", **settings):
    with tempfile.TemporaryDirectory() as folder:
        with activate(policy, folder, **settings) as guard:
            result = program()
        records = [*read_records([guard.trace_dir])]
    assert [each for each in records if each["event"] == "probe_error"] == []
    return Run(result, [*Trace(records)])


def steps(model, loss_of, count=4, **options):
    return fit(model, (loss_of(step) for step in range(1, count + 1)), **options)


def features(is_broken=False):
    return torch.randn(2, 4) * (math.nan if is_broken else 1)


def nan_at(*bad_steps):
    model = Net()
    return steps(model, lambda step: model(features(step in bad_steps)).sum(), 6)


@pytest.mark.parametrize("name", sorted(trainings.FAULTY.keys() - {"a nan feature when compiled"}))
def test_the_same_program_without_its_fault_is_not_reported(name):
    assert run(lambda: trainings.FAULTY[name](fault=False)) == (True, [])


def test_a_fault_is_reported_once_and_a_later_one_again():
    run(lambda: nan_at(2, 4)).has(step=2)

    def recovers():
        model, labels = Net(), torch.tensor([0, -100, -100, 0, -100])
        loss = nn.CrossEntropyLoss()
        steps(model, lambda step: loss(model(features()), labels[step - 1].repeat(2)), 5)

    assert [each.first["step"] for each in run(recovers).incidents] == [2, 5]


def test_a_broken_model_does_not_hide_the_fault_of_the_next():
    def program():
        old = Net()
        optimizer = torch.optim.SGD(old.parameters())
        old(features(True)).sum().backward()
        optimizer.step()
        nan_at()
        nan_at(3)

    assert [each.first["step"] for each in run(program).incidents] == [1, 3]


def test_assert_raises_before_the_weights_are_touched():
    def program():
        model = Net()
        with pytest.raises(InvalidTokenError, match="the loss is not finite at step 3") as caught:
            steps(model, lambda step: model(features(step == 3)).sum())
        assert "the argument features" in caught.value.report
        return trainings.show_weights(model)

    for backend in ("torch", "triton"):
        ended = run(program, "assert", backend=backend)
        assert ended.result
        ended.has(step=3, action="raised")
    assert run(lambda: nan_at(3)).result is False


def test_assert_also_runs_a_model_of_the_programs_own_again():
    def program():
        model = Net(checkpoints=True).half()
        model.body[0].weight.data.fill_(3e4)
        with contextlib.suppress(InvalidTokenError):
            steps(model, lambda step: model(torch.ones(2, 4).half()).sum(), 1)

    specimens.runs.clear()
    run(program, "assert").has(kind="overflow", module="body.0")
    assert specimens.runs["Net.encode"] == 2


def test_an_update_that_breaks_a_weight_is_named():
    def program():
        model = mlp().half()
        steps(model, lambda step: model(torch.zeros(2, 4).half()).sum())

    run(program).has(step=2, parameter="0.weight", says="the update of step 1")


def test_running_statistics_are_not_blamed_for_the_nan_that_they_got():
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        model[0].weight.data.fill_(3e38)
        steps(model, lambda step: model(torch.ones(2, 4)).sum(), 1)
        return model[1].running_var.isnan().all()

    ended = run(program)
    assert ended.result
    ended.has(kind="overflow", module="0")


@pytest.mark.parametrize("place", [(0, 7), (150, 199)])
def test_a_nan_from_one_feature_shows_in_a_gradient_too_large_to_read_whole(place):
    def program():
        model, target = nn.Linear(200, 200, bias=False), torch.full((160, 200), 1.0)
        target[place] = 0
        steps(model, lambda step: (model(torch.randn(160, 200)).abs() * target).sqrt().sum(), 1)

    run(program).has(cause="nan_gradient", operation="sqrt", row=place[0])


def test_a_step_with_several_backward_passes_counts_once():
    def program():
        model = mlp()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure(batch):
            optimizer.zero_grad()
            (loss := model(batch).square().sum()).backward()
            return loss

        for step in (1, 2, 3):
            optimizer.step(functools.partial(closure, features(step == 3)))

    run(program).has(step=3)


def test_ids_that_no_loader_made_are_given_no_sample():
    def program(choose):
        model = nn.Embedding(9, 3)
        (ids,) = DataLoader(torch.tensor([7, 8]), 2)
        steps(model, lambda step: (model(choose(ids)).abs() * 0).sqrt().sum(), 1)

    run(lambda: program(lambda ids: ids)).has(row=0, sample=0)
    run(lambda: program(lambda ids: ids.flip(0))).has(row=0, sample=None)


def test_left_padding_in_float16_is_blamed_on_the_mask():
    def program(padding):
        model = trainings.llama(attn_implementation="eager").half()
        attention = model.model.layers[0].self_attn
        attention.q_proj.weight.data = 10 * torch.eye(16).half()
        attention.k_proj.weight.data = -torch.eye(16).half()  # a score below -16 overflows the mask
        ids, mask = torch.tensor([[3, 4], [5, 5]]), torch.tensor([[1, 1], padding])
        steps(model, lambda step: model(ids, mask, labels=ids).loss, 1)

    module = "model.layers.0.self_attn"
    run(lambda: program([0, 1])).has(kind="masked_row", module=module, mask="attention_mask", row=1)
    assert run(lambda: program([1, 0])).incidents == []


def test_a_program_with_no_modules_gets_its_line():
    def program():
        holder = nn.ParameterList([torch.ones(2, 4)])
        steps(holder, lambda step: distance(holder[0], holder[0].detach() + (step != 3)).sum())

    run(program).has(step=3, line=ANSWERS["a root of zero in the loss"]["line"])


def test_a_value_that_where_hides_from_the_loss_is_found():
    def program():
        model, counts = mlp(), torch.tensor([[0.0], [2.0]])
        steps(model, lambda step: torch.where(counts > 0, model(features()) / counts, 0).sum())

    run(program).has(cause="nan_gradient", operation="div", row=0, says="torch.where hides")


def test_a_scaler_that_skips_every_step_is_reported_once_its_scale_has_collapsed():
    def program(count):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", 1.0, backoff_factor=2.0**-6)
        steps(model, lambda step: (model(features()) * 0).sqrt().sum(), count, scaler=scaler)

    assert run(lambda: program(2)).incidents == []
    run(lambda: program(5)).has(step=3, operation="sqrt", spread_at=None)


def test_a_compiled_step_with_a_scaler_is_counted_and_its_overflow_is_no_fault():
    def program():
        model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-100)
        optimizer = torch.optim.SGD(model.parameters())

        @torch.compile(backend="eager")
        def step(batch):
            optimizer.zero_grad()
            scaler.scale(model(batch).square().sum() * 100).backward()
            scaler.step(optimizer)
            scaler.update()

        for number in range(1, 5):
            batch = features(number == 4)
            step(batch)

    run(program).has(step=4, kind="input", variable="batch")


class TestOnAGpu:
    """With the Triton backend, CPU tensors are treated as a GPU's."""

    @pytest.fixture
    def late(self, monkeypatch):
        """The sums of a step are not there yet when its optimizer asks for them."""

        def send(sums, tensors, send=Sums.__init__):
            send(sums, tensors)
            sums.sent_at = len(updates)

        updates = []
        monkeypatch.setattr(Sums, "__init__", send)
        monkeypatch.setattr(Sums, "have_arrived", lambda sums: len(updates) > sums.sent_at)
        with register_optimizer_step_post_hook(lambda *_: updates.append(None)):
            yield

    def test_a_clean_step_reads_nothing_that_has_not_arrived(self, monkeypatch):
        monkeypatch.setattr(Sums, "have_arrived", lambda sums: False)
        monkeypatch.setattr(reading, "unobserved", contextlib.nullcontext)

        def program():
            with HostReads() as reads:
                # A function mode is off inside the call that it handles.
                monkeypatch.setattr(torch.Tensor, "backward", backward_under_the_mode)
                trainings.a_root_of_zero(fault=False)
            return reads.places

        def backward_under_the_mode(loss):
            options = {"allow_unreachable": True, "accumulate_grad": True}
            seed = (torch.ones_like(loss),)
            torch.autograd._engine_run_backward((loss,), seed, False, False, (), **options)

        assert run(program, backend="triton") == ([], [])
        assert run(program, backend="torch").result

    @pytest.mark.parametrize(
        "name",
        [
            "ignored labels in a loop",
            "a nan feature in a loop",
            "a root of zero in a module",
            "a broken checkpoint",
        ],
    )
    def test_a_late_report_has_its_answer_and_the_step_that_spread_it(self, name, late):
        ended = run(trainings.FAULTY[name], backend="triton")
        spread_at = None if ended.result else ANSWERS[name]["step"]
        ended.has(**ANSWERS[name], spread_at=spread_at, is_late=True)

    def test_late_rewards_are_named_by_the_line_that_used_them(self, late):
        ended = run(trainings.flat_rewards, backend="triton")
        ended.has(step=3, kind="input", sample=4, spread_at=3, says="in policy_loss")

    def test_a_loss_that_arrives_before_the_update_is_run_again(self):
        ended = run(trainings.FAULTY["left padding in a librarys"], backend="triton")
        ended.has(**ANSWERS["left padding in a librarys"], spread_at=None)


class TestWhatAProgramNotices:
    def test_one_that_never_trains_keeps_pytorchs_own_module_call(self):
        call = nn.Module.__call__

        def program():
            Net()(features())
            before = nn.Module.__call__ is call
            nan_at()
            return before, nn.Module.__call__ is call

        assert run(program).result == (True, False)
        assert nn.Module.__call__ is call and not torch.is_anomaly_enabled()

    def test_its_own_anomaly_mode_still_raises_with_the_forward_stack(self):
        def program():
            model = mlp()
            torch.optim.SGD(model.parameters())
            with (
                pytest.warns(UserWarning) as warnings,
                pytest.raises(RuntimeError, match="returned nan"),
                torch.autograd.detect_anomaly(),
            ):
                (model(features()) * 0).sqrt().sum().backward()
            nan_at()
            return str(warnings[-1].message).split(" (Triggered")[0], torch.is_anomaly_enabled()

        stack, is_still_on = run(program).result
        assert stack.strip().endswith(".sqrt().sum().backward()") and not is_still_on

    @pytest.mark.parametrize("backend", ["torch", "triton"])
    def test_a_trained_model_can_be_copied_traced_and_freed(self, backend):
        def program():
            model = mlp()
            steps(model, lambda step: model(features()).sum())  # noqa: F821
            torch.fx.symbolic_trace(copy.deepcopy(model))(features())
            weight = weakref.ref(model[0].weight)
            del model
            gc.collect()
            return weight()

        assert run(program, backend=backend).result is None
