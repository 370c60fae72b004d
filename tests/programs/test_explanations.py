"""What the report says of a long sequence, a table of one's own, a pack, a label and a rank."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn, tensor
from torch.utils.data import DataLoader

from tests.programs import mistaken
from tests.programs.test_architectures import BART, PLAIN, TEXT
from tests.support import wrapped
from tests.support.programs import V, llama, run, tokenizer
from tokensan.tracer.read.incidents import Incident, Trace
from tokensan.tracer.read.reader import read_records
from tokensan.tracer.report.facts import Facts
from tokensan.tracer.report.program_diagnosis import diagnose_index
from tokensan.tracer.report.text_report import render_incident

LIMIT = 12
POSITIONS = {
    "bert": TEXT | PLAIN | {"max_position_embeddings": LIMIT},
    "roberta": TEXT | PLAIN | {"max_position_embeddings": LIMIT + 1},  # after its padding row
    "distilbert": TEXT | {"dim": 8, "n_layers": 1, "n_heads": 2, "max_position_embeddings": LIMIT},
    "bart": BART | {"max_position_embeddings": LIMIT},
    "opt": TEXT | PLAIN | {"ffn_dim": 16, "max_position_embeddings": LIMIT},
    "gpt2": TEXT | {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": LIMIT},
}


def unguarded(program):
    with pytest.raises((IndexError, OverflowError, RuntimeError)) as caught:
        program()
    return str(caught.value)


def with_positions(name, kind=transformers.AutoModel):
    return kind.from_config(transformers.AutoConfig.for_model(name, **POSITIONS[name])).eval()


def padded(samples):
    ids = nn.utils.rnn.pad_sequence(samples, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("name", POSITIONS)
def test_a_sequence_that_is_too_long_has_its_length_limit_and_sample(name):
    model, data = with_positions(name), [torch.randint(3, V, (n,)) for n in (LIMIT, 5, 7, 19, 9)]

    def program():
        for batch in DataLoader(data, 2, collate_fn=padded):
            model(**batch)

    assert "19 tokens" not in unguarded(program)
    ended = run(program)
    found = [ended.incident[field] for field in ("cause", "value", "argument", "row", "sample")]
    assert found == ["position_overflow", LIMIT, "input_ids", 1, 3]
    assert f"position {LIMIT} is outside the position table [0, {LIMIT})" in ended.report
    sentence, (step,) = diagnose_index(Facts(Incident(ended.incident["hops"], None, None)))
    assert f"19 tokens, and the model has {LIMIT} positions" in sentence
    assert f"max_length={LIMIT}" in step


def test_a_sequence_that_grows_too_long_while_generating():
    model = with_positions("opt", transformers.AutoModelForCausalLM)
    options = {"max_new_tokens": 9, "min_new_tokens": 9}
    (hop,) = run(lambda: model.generate(torch.full((1, 8), 5), **options)).incident["hops"]
    assert (hop["length"], hop["limit"], hop["argument"]) == (LIMIT + 1, LIMIT, None)


def test_another_shape_error_and_a_stray_position_are_no_lengths():
    model, ids = with_positions("bert"), torch.full((1, 4), 5)
    ended = run(lambda: model(ids, token_type_ids=torch.zeros(1, 3, dtype=torch.long)))
    assert "must match" in str(ended.error) and ended.incidents == []
    stray = tensor([[0, 1, 99, 3]])
    (hop,) = run(lambda: with_positions("gpt2")(ids, position_ids=stray)).incident["hops"]
    assert (hop["value"], hop["argument"], "length" in hop) == (99, "position_ids", False)


def test_positions_that_count_from_one_are_not_taken_for_a_longer_sequence():
    ids, positions = torch.full((1, LIMIT), 5), torch.arange(1, LIMIT + 1)[None]
    (hop,) = run(lambda: with_positions("gpt2")(ids, position_ids=positions)).incident["hops"]
    assert (hop["argument"], "length" in hop) == ("position_ids", False)


class Classifier(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.lookup = nn.Embedding(rows, 2)

    def forward(self, scale, text):
        return self.lookup(text) * scale


def test_an_added_token_overruns_a_table_of_the_programs_own():
    words = tokenizer()
    model = Classifier(words.vocab_size)
    words.add_tokens(["[NEW]"])
    ids = words(["t1 [NEW]"], return_tensors="pt").input_ids
    assert "[NEW]" not in unguarded(lambda: model(2, ids))
    ended = run(lambda: model(2, ids))
    assert [ended.incident[name] for name in ("index", "argument")] == ["token", "text"]
    assert f"added token [NEW]; the tokenizer has {V + 1} ids, and lookup has {V}" in ended.report
    assert f"give the table {V + 1} rows" in ended.report and "resize" not in ended.report


def test_a_transformers_model_inside_the_programs_own_is_still_to_be_resized():
    model, words = nn.Sequential(llama()), tokenizer()
    words.add_tokens(["[NEW]"])
    assert "resize_token_embeddings" in run(lambda: model(tensor([[V]]))).report


@pytest.mark.parametrize(("value", "is_named"), [(30, True), (7000, False)])
def test_a_tokenizer_is_offered_only_for_an_index_that_it_has(value, is_named):
    def program():
        _words = tokenizer()._tokenizer
        Classifier(10)(1, tensor([value]))

    report = run(program).report
    assert (f"a tokenizer in this process has {V} ids" in report) == is_named
    assert ("if the ids come from that tokenizer" in report) == is_named
    assert "corrupt" not in report


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda model, bad: model(bad), "input_ids"),
        (lambda model, bad: model.generate(bad, max_new_tokens=1), "inputs"),
        (lambda model, bad: nn.DataParallel(model)(bad), "input_ids"),
        (lambda model, bad: model.model.embed_tokens(bad), "input"),
        (lambda model, bad: get_peft_model(model, LoraConfig())(bad), "input_ids"),
    ],
    ids=["forward", "generate", "DataParallel", "a bare table", "PEFT"],
)
def test_a_positional_argument_has_its_name_from_the_signature(call, name):
    assert run(lambda: call(llama(), tensor([[1, V]]))).incident["argument"] == name


def documents(field):
    rows = [torch.randint(1, V, (n,)).tolist() for n in (4, 6, 3, 5, 7, 4, 6, 5)]
    data = [{"input_ids": ids, "labels": ids[:]} for ids in rows]
    data[6][field][2] = V + 2
    return data


def in_rows_of_their_own_length(samples):
    """As many rows as samples, but not the samples."""
    joined = {name: [each for sample in samples for each in sample[name]] for name in samples[0]}
    return {name: tensor(ids[: len(ids) // 2 * 2]).view(2, -1) for name, ids in joined.items()}


@pytest.mark.parametrize("field", ["input_ids", "labels"])
@pytest.mark.parametrize(
    "collate", [transformers.DataCollatorWithFlattening(), in_rows_of_their_own_length]
)
def test_among_packed_samples_the_one_that_held_the_index_is_named(collate, field):
    model, loader = llama(), DataLoader(documents(field), 4, collate_fn=collate)
    assert run(lambda: [model(**batch) for batch in loader]).incident["sample"] == 6


def test_a_sample_that_is_itself_a_pack_names_the_sequence_inside():
    model, pack = llama(), transformers.DataCollatorWithFlattening()
    rows = [pack(documents("input_ids")[start : start + 4]) for start in (0, 4)]
    loader = DataLoader([{name: ids[0] for name, ids in row.items()} for row in rows])
    ended = run(lambda: [model(**batch) for batch in loader])
    assert ended.incident["sample"] == 1
    assert "packs 4 sequences, and it is token 2 of sequence 2" in ended.report


def test_padding_is_not_taken_for_a_pack():
    ids, positions = tensor([[0, 0, 4, V, 5]]), tensor([[0, 0, 0, 1, 2]])
    assert "packs" not in run(lambda: llama()(ids, position_ids=positions)).report


@pytest.mark.parametrize(
    ("labels", "count", "advice"),
    [
        ([0, 1, 2, 3, 1, 0, -100], "1 of 6 labels is", "may be a corrupt row"),
        ([1, 2, 77, 1], "1 of 4 labels is", "may be a corrupt row"),
        ([1, 3, 2, 3], "2 of 4 labels are", "count the labels from 0"),
        ([0, 255, 255, 1], "2 of 4 labels are", "ignore_index=255"),
        ([0, 4, 5, 6], "3 of 4 labels are", "map the labels"),
    ],
)
def test_the_advice_follows_from_how_many_labels_are_out_of_range(labels, count, advice):
    scores, labels = torch.ones(len(labels), 3), tensor(labels)
    report = run(lambda: F.cross_entropy(scores, labels)).report
    assert f"{count} out of range" in report and advice in report
    assert ("Raise the number of classes" in report) == (advice == "count the labels from 0")


class Head(nn.Module):
    def forward(self, scores, labels):
        return F.cross_entropy(scores * 2, labels.view(-1), ignore_index=9)


@pytest.mark.parametrize("value", [3, -2])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.wide)])
def test_a_bad_label_is_found_in_a_compiled_loss(backend, value):
    scores, good, bad = torch.rand(3, 3), tensor([0, 9, 2]), tensor([0, 9, value])

    def program(labels):
        torch.compiler.reset()
        return torch.compile(Head(), backend=backend, fullgraph=True)(scores, labels).item()

    assert run(lambda: program(good)) == (program(good), None, [])
    assert "labels" not in unguarded(lambda: program(bad))
    incident = run(lambda: program(bad)).incident
    found = [incident[name] for name in ("value", "index", "argument", "row")]
    assert found == [value, "label", "labels", 2]


@pytest.mark.wide
def test_a_compiled_loss_still_runs_under_vmap():
    def loss(scores, label):
        return F.cross_entropy(scores[None], label[None])

    def program(labels):
        gradients = torch.compile(torch.vmap(torch.func.grad(loss)), backend="aot_eager")
        return gradients(torch.ones(2, 3), tensor(labels)).tolist()

    assert run(lambda: program([0, 2])) == (program([0, 2]), None, [])


def test_an_exported_loss_holds_no_operator_of_ours():
    exported = run(lambda: torch.export.export(Head(), (torch.rand(2, 3), tensor([0, 1])))).result
    assert "cross_entropy" in str(exported) and "tokensan" not in exported.graph_module.code


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What each mistaken program prints under `tokensan run`, followed by its report."""
    folder = tmp_path_factory.mktemp("mistaken")
    variables = {"PYTHONPATH": Path(__file__).parents[2], "GLOO_SOCKET_IFNAME": "lo"}
    command = wrapped.wrapped([sys.executable, mistaken.__file__])
    wrapped.finish(command, folder, OMP_NUM_THREADS=1, **variables)
    incidents = Trace(read_records([folder / "tokensan-traces"]))
    return {
        program: (folder / f"{program.__name__}.log").read_text() + render_incident(incident)
        for program, incident in zip(mistaken.ANSWERS, incidents, strict=True)
    }


@pytest.mark.parametrize("program", mistaken.ANSWERS)
def test_under_tokensan_run_each_mistake_gets_its_answer(program, outputs):
    answer, said = mistaken.ANSWERS[program], " ".join(outputs[program].split())
    assert [each for each in answer if each not in said] == []
    if program is not mistaken.one_rank_of_two:  # this process is not fit to be forked
        error = unguarded(program)
        assert [each for each in answer if each in error] == []


def test_a_cell_shows_words_where_a_log_has_json(capfd, monkeypatch):
    def shown(policy):
        run(lambda: nn.Embedding(4, 1)(tensor([9])), policy)
        return [line for line in capfd.readouterr().err.splitlines() if "embed_input" in line]

    assert [json.loads(line)["value"] for line in shown("drop")] == [9]  # the control
    monkeypatch.setattr("IPython.get_ipython", object)
    assert shown("drop") == []  # the error has the report
    (line,) = shown("clamp")
    assert line.startswith("tokensan: a call had a fault") and "clamped" in line
