"""The decoder that Llama, Qwen2 and Qwen3 share, and an EAGLE head built of the same layers.

Qwen2 is Llama with biases, and Qwen3 is Llama with normalised queries and keys. The weights that a
checkpoint has say which it is.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from tokensan.engine.errors import ConfigError
from tokensan.engine.model.attention import Layout
from tokensan.engine.model.checkpoint import Checkpoint
from tokensan.engine.model.ops import Op, linear, rms_norm


class Watcher(Protocol):
    def enter(self, module: str, inputs: Tensor) -> None: ...

    def leave(self, module: str, inputs: Tensor, outputs: Tensor) -> None: ...


class _Weights:
    """A checkpoint's weights, as the device wants them."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, device
        self.names: dict[Op, tuple[str, ...]] = {}  # the checkpoint's modules in each op

    def tensor(self, name: str) -> Tensor:
        return self._read(name).to(self.device, self.dtype)

    def norm(self, name: str, *, optional: bool = False) -> Op:
        if optional and f"{name}.weight" not in self.checkpoint:
            return lambda x: x
        op = rms_norm(self.tensor(f"{name}.weight"), self.checkpoint.norm_epsilon)
        self.names[op] = (name,)
        return op

    def linear(self, *names: str) -> Op:
        """Join several projections of the same input, so that they take one product."""
        weight = torch.cat([self._read(f"{name}.weight") for name in names])
        has_bias = f"{names[0]}.bias" in self.checkpoint
        bias = torch.cat([self._read(f"{name}.bias") for name in names]) if has_bias else None
        op = linear(weight, bias, self.dtype, self.device)
        self.names[op] = names
        return op

    def _read(self, name: str) -> Tensor:
        weight = self.checkpoint[name]
        if name.split(".")[-2] not in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return weight
        # RoPE pairs each head's two halves. Side by side, a pair is one complex number to rotate.
        halves: Tensor = weight.unflatten(0, (-1, 2, self.checkpoint.head_size // 2))
        return halves.transpose(1, 2).reshape(weight.shape)


class _Layer:
    def __init__(self, weights: _Weights, index: int, *, in_head: bool) -> None:
        shape = weights.checkpoint
        self.heads, self.kv_heads = shape.num_heads, shape.num_kv_heads
        self.head_size = shape.head_size
        layer = f"layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        self.attention_norm = weights.norm(f"{layer}.input_layernorm", optional=in_head)
        self.qkv = weights.linear(*(f"{attention}.{part}_proj" for part in "qkv"))
        self.has_head_norms = f"{attention}.q_norm.weight" in shape
        self.query_norm = weights.norm(f"{attention}.q_norm", optional=True)
        self.key_norm = weights.norm(f"{attention}.k_norm", optional=True)
        self.out = weights.linear(f"{attention}.o_proj")
        self.mlp_norm = weights.norm(f"{layer}.post_attention_layernorm")
        self.gate_and_up = weights.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj")
        self.down = weights.linear(f"{mlp}.down_proj")

    def __call__(self, x: Tensor, turns: Tensor, layout: Layout, cache: Tensor) -> Tensor:
        x = self.self_attn(self.attention_norm(x), turns, layout, cache).add_(x)
        return self.mlp(self.mlp_norm(x)).add_(x)

    def self_attn(self, x: Tensor, turns: Tensor, layout: Layout, cache: Tensor) -> Tensor:
        qkv = self.qkv(x).view(x.shape[0], -1, self.head_size)
        queries, keys_and_values = qkv.split_with_sizes([self.heads, 2 * self.kv_heads], dim=1)
        if self.has_head_norms:
            keys = keys_and_values[:, : self.kv_heads]
            queries.copy_(self.query_norm(queries))
            keys.copy_(self.key_norm(keys))
        _rotate(qkv[:, : self.heads + self.kv_heads], turns)
        return self.out(layout.attend(queries, keys_and_values, cache))

    def mlp(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x).chunk(2, dim=1)
        return self.down(F.silu(gate).mul_(up))


def _rotate(heads: Tensor, turns: Tensor) -> None:
    if heads.dtype == torch.float32:
        heads.view(torch.complex64).mul_(turns)
    else:
        heads.copy_((heads.float().view(torch.complex64) * turns).view(torch.float32))


class Decoder:
    """A language model, or with `target` a head that drafts from that model's hidden states."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        device: torch.device,
        target: "Decoder | None" = None,
    ) -> None:
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, device
        self._frequencies = checkpoint.rope_frequencies().to(device)
        weights = _Weights(checkpoint, dtype, device)
        self._names = weights.names
        if target is None and "fc.weight" in checkpoint:
            raise ConfigError(
                f"{checkpoint.name} is a head: use it with --speculative-method eagle"
            )
        self._fuse = None if target is None else weights.linear("fc")
        self._layers = [
            _Layer(weights, index, in_head=target is not None)
            for index in tqdm(
                range(checkpoint.num_layers),
                desc=f"Loading {checkpoint.name}",
                unit="layer",
                mininterval=1,
            )
        ]
        self._norm = weights.norm("norm", optional=target is not None)
        self._table: Tensor
        if target is None or "embed_tokens.weight" in checkpoint:
            self._table = weights.tensor("embed_tokens.weight")
        else:
            self._table = target._table
        self._unembed: Op
        if target is None or "lm_head.weight" in checkpoint:
            is_tied = checkpoint.is_tied and target is None
            self._unembed = weights.linear("embed_tokens" if is_tied else "lm_head")
        else:
            self._unembed = target._unembed

    @property
    def bytes_per_slot(self) -> int:
        shape = self.checkpoint
        return shape.num_layers * 2 * shape.num_kv_heads * shape.head_size * self.dtype.itemsize

    def new_cache(self, slots: int) -> list[Tensor]:
        shape = (slots, 2 * self.checkpoint.num_kv_heads, self.checkpoint.head_size)
        return [torch.empty(shape, dtype=self.dtype, device=self.device) for _ in self._layers]

    def forward(
        self, ids: Tensor, layout: Layout, cache: list[Tensor], hidden: Tensor | None = None
    ) -> Tensor:
        """Return the hidden state after each flat id. A head also reads the previous state."""
        x = self.embed(ids)
        if self._fuse is not None and hidden is not None:
            x = self._fuse(torch.cat([x, hidden], dim=1))
        angles = layout.positions[:, None, None] * self._frequencies
        turns = torch.complex(angles.cos(), angles.sin())
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x = layer(x, turns, layout, layer_cache)
        return self._norm(x)

    def watched(self, watcher: Watcher) -> "Decoder":
        """Return a twin that shows `watcher` each module of `forward`, by its checkpoint's name."""

        def watch(function: Callable[..., Tensor], name: str, *fused: str) -> Any:
            def run(x: Tensor, *rest: Any) -> Tensor:
                watcher.enter(name, x)
                watcher.leave(name, x, output := function(x, *rest))
                return output

            def run_fused(x: Tensor) -> Tensor:
                output, names = function(x), (name, *fused)
                sizes = [self.checkpoint.rows_of(f"{each}.weight") for each in names]
                for each, part in zip(names, output.split(sizes, dim=-1), strict=True):
                    watcher.enter(each, x)
                    watcher.leave(each, x, part)
                return output

            return run_fused if fused else run

        def watch_layer(index: int, layer: _Layer) -> Any:
            twin, name = copy.copy(layer), f"layers.{index}"
            for field, op in vars(layer).items():
                if callable(op) and op in self._names:
                    setattr(twin, field, watch(op, *self._names[op]))
            for part in ("self_attn", "mlp"):
                setattr(twin, part, watch(getattr(twin, part), f"{name}.{part}"))
            return watch(twin, name)

        twin = copy.copy(self)
        twin._layers = [*itertools.starmap(watch_layer, enumerate(self._layers))]
        vars(twin).update(_norm=watch(self._norm, "norm"), embed=watch(self.embed, "embed_tokens"))
        return twin

    def first_values(self, ids: Tensor) -> Tensor:
        """Return the values that the first layer caches for each id. No position changes them."""
        layer = self._layers[0]
        return layer.qkv(layer.attention_norm(self.embed(ids)))[
            :, -layer.kv_heads * layer.head_size :
        ]

    def embed(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self._table)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._unembed(hidden).float()
