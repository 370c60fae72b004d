"""The model, the requests and the faults that both differential tests of transformers use."""

import math
from typing import NamedTuple

import torch
from transformers import LlamaForCausalLM

from tests.differential.promises import Expected
from tests.support.programs import SIZES, V

PAGE, NEW_TOKENS = 4, 8
SHARED = [5, 9, 2, 7, 11, 3, 8, 6]  # two full pages
NEIGHBOURS = [[*SHARED, 4, 1], [*SHARED, 12], [13, 14, 15]]
LONG = [*SHARED, *range(16, 30)]  # only this request reaches the positions of the faults
# A hit in the prefix cache would skip any earlier position of the prompt.
IN_THE_PROMPT, IN_THE_OUTPUT = len(LONG) - 2, len(LONG) + 2


class Fault(NamedTuple):
    expected: Expected
    status: int  # of the reply
    planted: tuple = ()  # what, at which position, and how many times
    prompt: list = LONG
    temperature: float = 0

    def plan(self, together):
        names = ("fault", "position", "times")
        return {"together": together, **dict(zip(names, self.planted, strict=False))}


def _fails(cause):
    return Expected(("request_failed",), (cause,))


_HEALS = Expected(("recovered",), ("nan_logits",))
FAULTS = {
    "bad prompt id": Fault(_fails("caller_supplied"), 400, prompt=[*SHARED, V, 3]),
    "overflowing temperature": Fault(_fails("parameter_overflow"), 400, temperature=1e-44),
    "masked row": Fault(_fails("all_masked_logits"), 500, ("masked", IN_THE_OUTPUT, math.inf)),
    "NaN logits": Fault(_fails("nan_logits"), 500, ("logits", IN_THE_OUTPUT, math.inf)),
    "NaN keys of the prompt": Fault(_fails("nan_logits"), 500, ("keys", IN_THE_PROMPT, math.inf)),
    "NaN values of the output": Fault(
        _fails("nan_logits"), 500, ("values", IN_THE_OUTPUT, math.inf)
    ),
    "one-off NaN logits": Fault(_HEALS, 200, ("logits", IN_THE_OUTPUT, 1)),
    "one-off NaN values of the prompt": Fault(_HEALS, 200, ("values", IN_THE_PROMPT, 1)),
    "one-off NaN keys of the output": Fault(_HEALS, 200, ("keys", IN_THE_OUTPUT, 1)),
}


def tiny_model(kind=LlamaForCausalLM, **options):
    """Its weights are large enough that each token depends on the whole context."""
    sizes = {**SIZES, "num_hidden_layers": 3, "num_key_value_heads": 2, "vocab_size": V}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(kind.config_class(**sizes, initializer_range=0.5, **options)).eval()
    model.generation_config.update(do_sample=True, temperature=0.9, top_k=5, eos_token_id=V + 7)
    return model
