"""The faults that are planted in a KV cache for the audit to find. It knows no engine."""

import random
from typing import NamedTuple

KINDS = ("foreign", "shifted", "wrong_token", "unknown")
BLOCK, PROMPT_LENGTH = 16, 52


class Corruption(NamedTuple):
    kind: str
    position: int
    length: int
    layer: int | None  # None for all

    def expected(self):
        return self.kind, self.position, self.length, self.layer or 0


def corruptions(seed, count, layers, kinds=KINDS):
    """One block or one position of a prompt's first three blocks, in all layers or in one."""
    dice = random.Random(seed)
    for number in range(count):
        kind = kinds[number % len(kinds)]
        is_one_input = kind == "wrong_token"
        length = 1 if is_one_input else dice.choice([1, BLOCK])
        position = dice.randrange(1, 3 * BLOCK) if length == 1 else dice.randrange(3) * BLOCK
        layer = None if is_one_input else dice.choice([None, dice.randrange(layers)])
        yield Corruption(kind, position, length, layer)


def prompt(seed):
    """Even seeds and odd ones share no id, so that no two such prompts share values by chance."""
    return random.Random(seed).sample(range(300 + seed % 2, 1000, 2), PROMPT_LENGTH)


def summary(mismatch):
    return tuple(mismatch[name] for name in ("kind", "position", "length", "layer"))
