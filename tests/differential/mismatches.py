"""The faults that are planted in a KV cache for the audit to find. It knows no engine."""

import random
from typing import NamedTuple

KINDS = ("foreign", "shifted", "wrong_token", "unknown")
SOURCES = ("computed", "prefix_cache", "offload")
BLOCK, PROMPT_LENGTH = 16, 52
OTHER_ID = 7
NO_COPY = 1.04  # times a twin's values: those of its id, but no longer the twin's own


class Corruption(NamedTuple):
    kind: str
    position: int
    length: int
    layer: int | None  # None for all

    def expected(self, ranks=1):
        """No rank alone can tell which id a value is of."""
        kind = "unknown" if self.kind == "wrong_token" and ranks > 1 else self.kind
        return kind, self.position, self.length, self.layer or 0

    def donor(self, own, other):
        """The prompt of the request that has the wrong values, and their first position in it."""
        if self.kind == "wrong_token":
            return [*own[: self.position], OTHER_ID, *own[self.position + 1 :]], self.position
        if self.kind == "shifted":
            return own, (self.position + BLOCK) % (3 * BLOCK)
        return other, self.position


WHOLE_BLOCK = Corruption("foreign", BLOCK, BLOCK, None)


def corruptions(seed, count, layers):
    """One block or one position of a prompt's first three blocks, in all layers or in one."""
    dice = random.Random(seed)
    for number in range(count):
        kind = KINDS[number % len(KINDS)]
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


def assert_found(incidents, faults, source, ranks, outcomes):
    """Fault number n was planted in the request "rn", and its donor was "rn-other"."""
    found = [each["kv_mismatch"] for each in incidents]
    assert [*map(summary, found)] == [each.expected(ranks) for each in faults], found
    owners = [f"r{n}-other" if each.kind == "foreign" else None for n, each in enumerate(faults)]
    assert [each["owner"] for each in found] == owners, found
    assert {each["source"] for each in found} == {source}, found
    assert [each["outcome"] for each in incidents] == outcomes, incidents
