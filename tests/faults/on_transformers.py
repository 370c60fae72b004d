"""Kinds in `generate()`, where there is no request: the report must name the caller's line."""

from tests.faults import score
from tests.faults.score import RAISES, Kind
from tests.support.forked import forked
from tokensan.tracer.records import Cause, Event

WHERE = "transformers"
POSITIONS = 8


def generate(prompts, **options):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    tokens = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": None}
    config = GPT2Config(n_positions=POSITIONS, n_embd=8, n_layer=1, n_head=1, **tokens)
    return GPT2LMHeadModel(config).eval().generate(torch.tensor(prompts), **options).tolist()


def outgrow_the_position_table():
    generate([[1, 2]], max_new_tokens=POSITIONS)


def pad_with_minus_one():
    """A row that has finished is fed the pad id for as long as the other goes on."""
    prompts = [[1, 2], [1, 30]]
    ends_first_row = generate(prompts, max_new_tokens=1)[0][-1]
    generate(prompts, max_new_tokens=3, eos_token_id=ends_first_row, pad_token_id=-1)


KINDS = {
    Kind(16, "Position overflow", Event.EMBEDDING, Cause.POSITION_OVERFLOW, RAISES): (
        outgrow_the_position_table
    ),
    Kind(17, "Supplied as the pad id", Event.EMBEDDING, Cause.CALLER_SUPPLIED, RAISES): (
        pad_with_minus_one
    ),
}


def score_kind(kind):
    unguarded, run = forked(KINDS[kind]), forked(KINDS[kind], policy="drop")
    return score.judge(
        kind,
        WHERE,
        run.records,
        unguarded=unguarded.error and f"program dies: {type(unguarded.error).__name__}",
        contained=repr(run.error) == repr(unguarded.error) and hasattr(run.error, "__notes__"),
        is_victim=lambda incident: incident["hops"][0]["caller"].startswith(__file__),
    )
