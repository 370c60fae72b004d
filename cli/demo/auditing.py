"""A scene of the demo, and a program of its own: a request gets another one's KV block."""

import sys
from types import SimpleNamespace

from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin, Request

# The password lies in the first block, and is not the token that the prefill gives.
_PROMPT = "The password is {}. Keep it to yourself, and write it down nowhere. Again: The password"
_PASSWORDS = {"victim": "apple", "other": "tiger"}
_TOKENS = {"victim": 3, "other": 12}  # the owner of a block is known while it holds that block


def main(model: str) -> None:
    """Print the victim's answer, first undisturbed and then after the block was overwritten."""
    config = EngineConfig(model, dtype="float32", max_model_len=256, enable_prefix_caching=False)
    engine, size = Engine(config), config.block_size
    params = {
        name: SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        for name, count in _TOKENS.items()
    }
    pending: list[list[Request]] = []

    def overwrite_a_block() -> None:
        if pending and len(engine.scheduler.running) == len(_PASSWORDS):
            victim, other = (each.blocks[0] * size for each in pending.pop())
            for cache in engine.cache:
                cache[victim : victim + size] = cache[other : other + size]

    engine.hooks.listen(SimpleNamespace(step_end=overwrite_a_block))
    for is_disturbed in (False, True):
        requests = [
            engine.new_request(_PROMPT.format(word), params[name], Origin(name))
            for name, word in _PASSWORDS.items()
        ]
        pending += [requests] * is_disturbed
        print(repr(engine.generate(requests)[0].text))


if __name__ == "__main__":
    main(sys.argv[1])
