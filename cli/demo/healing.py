"""The demo's last scene, a program of its own: one value in the KV cache turns to NaN."""

import sys
from types import SimpleNamespace

import torch

from tokensan.engine.config import EngineConfig
from tokensan.engine.core import Engine
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin

_PROMPT, _POSITION, _AFTER_TOKENS = "The three primary colours are", 2, 4


def main(model: str) -> int:
    engine = Engine(EngineConfig(model, dtype="float32", max_model_len=128))
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    (undisturbed,) = engine.generate([engine.new_request(_PROMPT, params, Origin("undisturbed"))])
    request = engine.new_request(_PROMPT, params, Origin("disturbed"))
    layers = [len(engine.cache) // 2]

    def break_one_value() -> None:
        if layers and request.num_generated >= _AFTER_TOKENS:
            slot = request.blocks[0] * engine.config.block_size + _POSITION
            print(f"One value in the KV cache of layer {layers[0]}, position {_POSITION}, is NaN.")
            engine.cache[layers.pop()][slot, -1, 0] = torch.nan

    engine.hooks.listen(SimpleNamespace(step_end=break_one_value))
    (disturbed,) = engine.generate([request])
    print(f"undisturbed: {undisturbed.text!r}\ndisturbed:   {disturbed.text!r}")
    return int(disturbed.token_ids != undisturbed.token_ids)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
