"""The soak's requests, all drawn from one seed."""

import random
import string
from dataclasses import dataclass

from tests.faults.models import ADDED_TOKENS, OVERFLOWED_TOKEN
from tokensan.tracer.records import Cause

FAULTY_EVERY = 10
ABORTED_SHARE = 0.08


@dataclass(frozen=True)
class Call:
    name: str
    body: dict
    cause: str | None  # of its fault; None for a bystander
    hang_up_after: int | None  # events of a stream; hundredths of a second for a whole reply

    @property
    def is_chat(self):
        return "messages" in self.body

    @property
    def client_id(self):
        return f"{'chatcmpl' if self.is_chat else 'cmpl'}-{self.name}"


def draw_calls(count, seed):
    dice = random.Random(seed)
    prefixes = [_words(dice, 14) for _ in range(6)]  # each spans several blocks of the cache
    faulty = set(dice.sample(range(count), count // FAULTY_EVERY))
    calls = []
    for number in range(count):
        text = dice.choice([*prefixes, "", ""]) + _words(dice, dice.randint(1, 8))
        body = {"prompt": text}
        if dice.random() < 0.3:
            body = {"messages": [{"role": "user", "content": text}]}
        cause, fields = _faulty(dice) if number in faulty else (None, _sound(dice))
        body |= {**fields, **_extras(dice, "messages" in body), "stream": dice.random() < 0.5}
        hang_up_after = dice.randint(0, 4) if dice.random() < ABORTED_SHARE else None
        calls.append(Call(f"r{number}", body, cause, hang_up_after))
    return calls


def _words(dice, count):
    lengths = (dice.randint(2, 7) for _ in range(count))
    return "".join(" " + "".join(dice.choices(string.ascii_lowercase, k=n)) for n in lengths)


def _sound(dice):
    fields = {"temperature": 0, "max_tokens": dice.randint(1, 32)}
    return fields | dice.choice(
        [
            *[{}] * 4,
            {"structured_outputs": {"regex": "[a-m]{8,40}"}},
            {"structured_outputs": {"choice": ["yes", "no", "maybe"]}},
            {"bad_words": ["no", "the"], "min_tokens": fields["max_tokens"]},
            {"allowed_token_ids": dice.sample(range(3, ADDED_TOKENS.start), 50)},
            # top_k keeps it off the overflowed token.
            {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": dice.getrandbits(32)},
        ]
    )


def _faulty(dice):
    """Ordinary requests: two whose constraints clash, and one that meets an overflowed weight."""
    cause, fields = dice.choice(
        [
            (Cause.ALL_MASKED_LOGITS, {"structured_outputs": {"choice": ["yes", "no"]}}),
            (Cause.ALL_MASKED_LOGITS, {"allowed_token_ids": [3], "stop_token_ids": [3]}),
            (Cause.NAN_LOGITS, {"allowed_token_ids": [OVERFLOWED_TOKEN]}),
        ]
    )
    sampling = {"temperature": dice.choice([0, 1, 1]), "seed": dice.getrandbits(32)}
    return cause, {**fields, **sampling, "min_tokens": 10, "max_tokens": 16}


def _extras(dice, is_chat):
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.2, "repetition_penalty": 1.2}
    return dice.choice([{}, {}, penalties, {"logprobs": True if is_chat else 2}])
