"""The embedding probe in transformers: `generate()` and a training loop, on tiny models."""

import sys
import textwrap

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from tests.support import wrapped
from tests.support.forked import forked

V, POSITIONS = 50, 8
TOKENS = {"vocab_size": V, "bos_token_id": 1, "eos_token_id": None}


def gpt2():
    config = GPT2Config(n_positions=POSITIONS, n_embd=8, n_layer=1, n_head=1, **TOKENS)
    return GPT2LMHeadModel(config).eval()


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(num_attention_heads=1, **sizes, **TOKENS)).eval()


def generate(model, prompts, **options):
    options = {"max_new_tokens": 3, "do_sample": False, **options}
    return model.generate(torch.tensor(prompts), **options).tolist()


def train(model, *batches):
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.1), []
    for ids in map(torch.tensor, batches):
        loss = model(input_ids=ids, labels=ids.masked_fill((ids < 0) | (ids >= V), -100)).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def finish_one_row_early(model, **options):
    """A finished row is fed the pad id for as long as the other goes on."""
    prompts = [[1, 2], [1, 30]]
    first, second = (row[2] for row in generate(model, prompts, max_new_tokens=1))
    assert first != second
    return generate(model, prompts, eos_token_id=first, **options)


def configured_pad():
    model = gpt2()
    model.generation_config.pad_token_id = -1
    return finish_one_row_early(model)


def head_wider_than_table():
    """The model makes the id itself, so nobody supplied it."""
    model = llama()
    model.lm_head = torch.nn.Linear(8, V + 1)
    model.lm_head.bias.data[V] = 100
    return generate(model, [[1, 2]])


FAULTS = {
    "added token, generate": (
        lambda: generate(llama(), [[1, V]]),
        ("model.embed_tokens", V, "caller_supplied", "inputs", "generate"),
    ),
    "added token, training": (
        lambda: train(gpt2(), [[1, 2]], [[1, V + 1]]),
        ("transformer.wte", V + 1, "caller_supplied", "input_ids", "train"),
    ),
    "pad id given, generate": (
        lambda: finish_one_row_early(gpt2(), pad_token_id=-1),
        ("transformer.wte", -1, "caller_supplied", "pad_token_id", "generate"),
    ),
    "pad id configured, generate": (
        configured_pad,
        ("transformer.wte", -1, "caller_supplied", "generation_config.pad_token_id", "generate"),
    ),
    "pad id, training": (
        lambda: train(llama(), [[1, 2, -100]]),
        ("model.embed_tokens", -100, "caller_supplied", "input_ids", "train"),
    ),
    "positions, generate": (
        lambda: generate(gpt2(), [[1, 2]], max_new_tokens=POSITIONS),
        ("transformer.wpe", POSITIONS, "position_overflow", None, "generate"),
    ),
    "positions, training": (
        lambda: train(gpt2(), [[1] * (POSITIONS + 1)]),
        ("transformer.wpe", POSITIONS, "position_overflow", None, "train"),
    ),
    "generated id": (
        head_wider_than_table,
        ("model.embed_tokens", V, "unknown", None, "generate"),
    ),
}


def provoke(name):
    return FAULTS[name][0]()


@pytest.mark.parametrize("name", FAULTS)
def test_the_record_names_the_table_the_line_and_no_more_cause_than_was_seen(name):
    control = forked(provoke, name)
    assert type(control.error) is IndexError, control.traceback
    run = forked(provoke, name, policy="drop")
    assert repr(run.error) == repr(control.error)
    (hop,) = run.hops
    file, _, function = hop["caller"].partition(" in ")
    found = (hop["module"], hop["value"], hop["cause"], hop.get("supplied_as"), function)
    assert found == FAULTS[name][1]
    assert file.startswith(__file__)


def clean():
    return generate(gpt2(), [[1, 2]], do_sample=True), train(llama(), [[1, 2, 3]], [[4, 5]])


def test_clean_generation_and_training_are_unchanged():
    run = forked(clean, policy="assert")
    assert run.result == forked(clean).result
    assert not run.hops


def test_tokensan_run_reports_the_module_and_the_scripts_line(tmp_path):
    script = """\
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel

        model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1))
        model.generate(torch.tensor([[1, 50]]), max_new_tokens=2)
    """
    (tmp_path / "chat.py").write_text(textwrap.dedent(script))
    done = wrapped.finish(wrapped.wrapped([sys.executable, "chat.py"]), tmp_path)
    assert done.returncode == 1
    report = done.stderr.partition("\nIndexError: index out of range in self\n")[2]
    for expected in ("transformer.wte", "chat.py:5", "caller_supplied", "row 0, column 1"):
        assert expected in report
    assert "resize" not in report  # no tokenizer was seen, so nothing shows that it would help
