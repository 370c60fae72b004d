"""Speculation changes how fast tokens come, and not which."""

import dataclasses
import itertools
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.engine import generate, listen, new_engine
from tokensan.engine.parts import Parts

ALPHABET, LENGTH, TEMPERATURE, SAMPLES = [10, 11, 12], 3, 4.0, 1000
PROMPT = [10, 10, 11, 10, 12, 11, 11, 12, 12, 10]  # every pair, so that n-gram lookup has drafts
CHI_SQUARED_LIMIT = 54.05  # 26 degrees of freedom, p = 0.001


@pytest.fixture(scope="module")
def exact(model):
    """The probability of every output, by transformers."""
    outputs = list(itertools.product(range(len(ALPHABET)), repeat=LENGTH))
    ids = torch.tensor([PROMPT + [ALPHABET[i] for i in output] for output in outputs])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model)(ids).logits
    probs = (logits[:, -LENGTH - 1 : -1, ALPHABET] / TEMPERATURE).softmax(dim=2)
    joint = probs.gather(2, torch.tensor(outputs)[:, :, None]).prod(dim=1)[:, 0]
    return dict(zip(map(tuple, ids[:, -LENGTH:].tolist()), joint.tolist(), strict=True))


def chi_squared(exact, model, parts=None, **options):
    engine = new_engine(model, parts, max_num_seqs=250, max_num_batched_tokens=4096, **options)
    # A random drafter would seldom propose an allowed token.
    listen(engine, drafts=lambda ids: ids.remainder_(len(ALPHABET)).add_(ALPHABET[0]))
    body = {"prompt": PROMPT, "allowed_token_ids": ALPHABET, "temperature": TEMPERATURE}
    outputs = generate(engine, *({**body, "max_tokens": 4, "seed": i} for i in range(SAMPLES)))
    assert any(output.request.num_accepted for output in outputs) == bool(options)
    seen = Counter(tuple(output.token_ids[:LENGTH]) for output in outputs)
    return sum((seen[ids] - SAMPLES * p) ** 2 / (SAMPLES * p) for ids, p in exact.items())


def test_samples_follow_the_targets_distribution(exact, model, drafter):
    assert chi_squared(exact, model, **drafter) < CHI_SQUARED_LIMIT


def test_too_lenient_an_acceptance_rule_is_noticed(exact, model, drafters):
    parts = Parts.of("torch")

    def lenient(drafts, ends, chances, *rest):
        return parts.rejection_sample(drafts, ends, 1.5 * chances, *rest)

    broken = dataclasses.replace(parts, rejection_sample=lenient)
    assert chi_squared(exact, model, broken, **drafters["draft_model"]) > CHI_SQUARED_LIMIT


def test_recovering_the_rejected_draft_itself_is_noticed(exact, model, drafters):
    parts = Parts.of("torch")

    def forgetful(probs, noise, drafts, *rest):
        return parts.sample_recovered_tokens(probs, noise, torch.full_like(drafts, -1), *rest)

    broken = dataclasses.replace(parts, sample_recovered_tokens=forgetful)
    assert chi_squared(exact, model, broken, **drafters["draft_model"]) > CHI_SQUARED_LIMIT
