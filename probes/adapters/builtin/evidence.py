"""Shows the examiner a request's KV cache in the built-in engine, and the model that wrote it."""

import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tokensan.probes.diagnosis.nan.examiner import Attend, Evidence
from tokensan.probes.diagnosis.nan.trail import Trail, layer_of


class RequestCache(Evidence):
    """It shows no stale slots, since this engine's attention never reads one."""

    def __init__(self, engine: Any, request: Any, length: int) -> None:
        self._engine, self._token_ids, size = engine, request.token_ids, engine.config.block_size
        self.layers, self.length = range(len(engine.cache)), length
        slots = torch.tensor(request.blocks)[:, None] * size + torch.arange(size)
        self._slots = slots.flatten()[:length].to(engine.device)

    def cache(self, layer: int) -> Tensor:
        return torch.cat(self._engine.cache[layer][self._slots].chunk(2, dim=1), dim=2)

    def parameters(self, layer: int | None) -> Iterator[tuple[str, Tensor]]:
        model = self._engine.model
        for name in model.checkpoint:
            if layer_of(name) == layer:
                yield name, model.checkpoint[name].to(model.dtype)

    def replay(self, position: int, attend: Attend, trail: Trail) -> bool:
        layers, model = itertools.count(), self._engine.model.watched(trail.see)

        def attend_once(queries: Tensor, keys_and_values: Tensor, cache: Tensor) -> Tensor:
            key, value = keys_and_values[0].chunk(2)
            return attend(next(layers), queries[0], key, value, key.shape[1] ** -0.5).view(1, -1)

        ids, positions = torch.tensor([[self._token_ids[position]], [position]]).to(model.device)
        trail.see("embed_tokens", model.embed(ids))
        layout = SimpleNamespace(positions=positions, attend=attend_once)
        model.logits(model.forward(ids, layout, self._engine.cache))
        return True
