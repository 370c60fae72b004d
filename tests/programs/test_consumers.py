"""Each function that takes indices: explained after its error on a CPU, or checked first."""

import math
import random
import sys
import threading
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from tests.support import wrapped
from tests.support.programs import run
from tokensan.probes import InvalidTokenError

TABLE = torch.ones(3, 5)
FIRST = {"backend": "triton", "check_indices": True}  # the GPU's way, on any device


def assign(ids):
    table = TABLE.clone()
    table[:, ids] = 0


# Each takes three indices into five entries.
CONSUMERS = {
    "gather": (lambda ids: TABLE.gather(1, ids[:, None]), "other"),
    "gather by keyword": (lambda ids: torch.gather(TABLE, dim=-1, index=ids.unsqueeze(1)), "other"),
    "scatter": (lambda ids: TABLE.scatter(1, ids[:, None], 1.0), "other"),
    "index_select": (lambda ids: TABLE.index_select(1, ids), "other"),
    "index_add": (lambda ids: TABLE.index_add(1, ids, TABLE[:, :3]), "other"),
    "indexing": (lambda ids: TABLE[torch.arange(3), ids], "other"),
    "indexing after ...": (lambda ids: TABLE[None, ..., ids], "other"),
    "assignment": (assign, "other"),
    "cross_entropy": (lambda ids: F.cross_entropy(TABLE, ids), "label"),
    "NLLLoss": (lambda ids: torch.nn.NLLLoss()(TABLE, ids), "label"),
    "one_hot": (lambda ids: F.one_hot(ids, num_classes=5), "label"),
    "EmbeddingBag": (lambda ids: torch.nn.EmbeddingBag(5, 2)(ids[:, None]), "token"),
}


@pytest.mark.parametrize("how", [{}, FIRST], ids=["after", "first"])
@pytest.mark.parametrize("value", [5, -6])
@pytest.mark.parametrize("name", CONSUMERS)
def test_a_bad_index_is_named_with_its_kind_and_row(name, value, how):
    consume, kind = CONSUMERS[name]
    with pytest.raises((IndexError, RuntimeError)) as unguarded:
        consume(tensor([0, 4, value]))
    ended = run(lambda: consume(tensor([0, 4, value])), **how)
    assert isinstance(ended.error, InvalidTokenError) == bool(how)
    assert isinstance(ended.error, unguarded.type)
    assert str(ended.error).startswith(str(unguarded.value))
    found = [ended.incident[field] for field in ("value", "index", "row")]
    assert found == [value, kind, 2]
    assert f"{value} is outside [0, 5)" in ended.report and __file__ in ended.report


@pytest.mark.parametrize("how", [{}, FIRST], ids=["after", "first"])
def test_what_pytorch_allows_is_no_fault(how):
    def program():
        results = [consume(tensor([0, 4, 1])) for consume, _ in CONSUMERS.values()]
        results.append(TABLE[:, tensor([-5, -1])])
        results.append(TABLE[tensor([True, False, True]), tensor([4])])
        results.append(F.cross_entropy(TABLE, tensor([-100, 1, 2])))
        results.append(F.cross_entropy(TABLE, tensor([255, 1, 2]), ignore_index=255))
        results.append(F.cross_entropy(TABLE, TABLE / 5))
        return [each.shape for each in results if each is not None]

    assert run(program, **how) == (program(), None, [])


def test_an_error_that_the_program_catches_is_no_fault():
    def program():
        for consume, _ in CONSUMERS.values():
            with pytest.raises((IndexError, RuntimeError)):
                consume(tensor([0, 4, 9]))
        raise KeyError("another matter")

    assert run(program).incidents == []


@pytest.mark.parametrize("program", [lambda: [][0], lambda: TABLE @ TABLE, lambda: TABLE.sum(7)])
def test_other_errors_are_no_incidents(program):
    assert run(program).incidents == []


def test_the_ignored_label_is_passed_over_and_another_negative_one_is_explained():
    ended = run(lambda: F.cross_entropy(TABLE, tensor([-100, -1, 2])))
    assert (ended.incident["value"], ended.incident["row"]) == (-1, 1)
    assert "pass ignore_index=-1" in ended.report


def test_the_failing_line_has_no_effect_when_it_is_read():
    counts, ids, calls = torch.zeros(5), tensor([1, 9]), []

    def next_ids():
        calls.append(1)
        return ids

    def in_place():
        return counts.add_(1)[ids]

    assert run(in_place).incident["value"] == run(lambda: counts[next_ids()]).incident["value"] == 9
    assert (counts.tolist(), calls) == ([1] * 5, [1])


class Holder(torch.nn.Module):
    def __init__(self, ids):
        super().__init__()
        self.register_buffer("ids", ids)
        self.batch = UserDict(labels=[ids])


@pytest.mark.parametrize(
    "program",
    [
        lambda held: TABLE.index_select(1, held.ids),
        lambda held: TABLE.index_select(-1, held.batch["labels"][0].view(-1).clone()),
        lambda held: F.log_softmax(TABLE, dim=-1).gather(1, (held.ids - 1)[: len(TABLE), None] + 1),
        lambda held: TABLE.scatter(1, held.ids.unsqueeze(TABLE.ndim - 1), random.random()),
    ],
    ids=["buffer", "item", "computed", "beside a call"],
)
def test_an_index_that_is_stored_or_computed_from_stored_tensors_has_its_row(program):
    incident = run(lambda: program(Holder(tensor([0, 4, 9])))).incident
    assert (incident["value"], incident["row"]) == (9, 2)


def test_under_assert_a_checked_index_never_reaches_pytorch():
    error = run(lambda: TABLE.gather(1, tensor([[9]])), "assert", **FIRST).error
    assert isinstance(error, InvalidTokenError) and isinstance(error, RuntimeError)
    assert str(error).startswith("index 9 is outside [0, 5)")


@pytest.mark.parametrize("how", [{}, FIRST], ids=["after", "first"])
@pytest.mark.parametrize(("value", "cause"), [(math.nan, "nan_logits"), (0, "all_masked_logits")])
def test_multinomial_names_the_row_that_it_cannot_sample(value, cause, how):
    probabilities = tensor([[0.5, 0.5], [value, 0.0]])
    incident = run(lambda: torch.multinomial(probabilities, 1), **how).incident
    assert (incident["cause"], incident["row"], incident["value"]) == (cause, 1, None)


def test_on_the_gpus_way_a_loss_is_checked_first_even_without_the_switch():
    bad = tensor([0, 4, 5])
    assert type(run(lambda: F.nll_loss(TABLE, bad), backend="triton").error) is InvalidTokenError
    assert type(run(lambda: TABLE[:, bad], backend="triton").error) is IndexError


def test_a_loss_can_still_be_scripted_and_compiled():
    def program():
        loss, labels = torch.nn.CrossEntropyLoss(), tensor([0, 1, 2])
        compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
        return [each(TABLE, labels).item() for each in (loss, torch.jit.script(loss), compiled)]

    assert run(program) == ([pytest.approx(math.log(5))] * 3, None, [])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_error_that_ends_a_thread_is_explained():
    def program():
        thread = threading.Thread(target=CONSUMERS["gather"][0], args=[tensor([0, 0, 7])])
        thread.start()
        thread.join()

    assert run(program).incident["value"] == 7


def test_an_unexplained_device_side_assert_names_the_switch(tmp_path):
    source = "import torch; raise RuntimeError('CUDA error: device-side assert triggered')"
    done = wrapped.finish(wrapped.wrapped(wrapped.python(source)), tmp_path)
    assert done.returncode == 1
    assert "TOKENSAN_CHECK_INDICES=1" in done.stderr and "1 incident" in done.stderr


def test_under_tokensan_run_a_script_and_its_child_process_are_explained(tmp_path):
    (tmp_path / "train.py").write_text(
        "import multiprocessing, torch\n"
        "def work(value): torch.ones(2, 3).index_select(1, torch.tensor([0, value]))\n"
        "child = multiprocessing.get_context('fork').Process(target=work, args=[7])\n"
        "child.start(); child.join(); work(8)\n"
    )
    done = wrapped.finish(wrapped.wrapped([sys.executable, "train.py"]), tmp_path)
    assert done.returncode == 1 and "train.py:2 in work" in done.stderr
    assert [hop["value"] for hop in wrapped.stored(tmp_path, "index_out_of_range")] == [7, 8]
