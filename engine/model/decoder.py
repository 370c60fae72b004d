"""The decoder that Llama, Qwen2 and Qwen3 share, and an EAGLE head built of the same layers.

Qwen2 is Llama with biases, and Qwen3 is Llama with normalised queries and keys. The weights that a
checkpoint has say which it is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from tokensan.engine.errors import ConfigError
from tokensan.engine.model.attention import Layout
from tokensan.engine.model.checkpoint import Checkpoint
from tokensan.engine.model.linear import Linear, linear


class _Weights:
    """A checkpoint's weights, as the device wants them."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> None:
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, device

    def tensor(self, name: str) -> Tensor:
        return self._read(name).to(self.device, self.dtype)

    def optional(self, name: str) -> Tensor | None:
        return self.tensor(name) if name in self.checkpoint else None

    def linear(self, *names: str) -> Linear:
        """One product for several projections of the same input."""
        weight = torch.cat([self._read(f"{name}.weight") for name in names])
        has_bias = f"{names[0]}.bias" in self.checkpoint
        bias = torch.cat([self._read(f"{name}.bias") for name in names]) if has_bias else None
        return linear(weight, bias, self.dtype, self.device)

    def _read(self, name: str) -> Tensor:
        weight = self.checkpoint[name]
        if name.split(".")[-2] not in ("q_proj", "k_proj", "q_norm", "k_norm"):
            return weight
        # RoPE pairs each head's two halves. Side by side, a pair is one complex number to rotate.
        halves = weight.unflatten(0, (-1, 2, self.checkpoint.head_size // 2))
        return halves.transpose(1, 2).reshape(weight.shape)


def _normalize(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else torch.rms_norm(x, weight.shape, weight, epsilon)


class _Layer:
    def __init__(self, weights: _Weights, index: int, *, in_head: bool) -> None:
        shape = weights.checkpoint
        self.heads, self.kv_heads = shape.num_heads, shape.num_kv_heads
        self.head_size, self.epsilon = shape.head_size, shape.norm_epsilon
        layer = f"layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        read = weights.optional if in_head else weights.tensor
        self.attention_norm = read(f"{layer}.input_layernorm.weight")
        self.qkv = weights.linear(*(f"{attention}.{part}_proj" for part in "qkv"))
        self.query_norm = weights.optional(f"{attention}.q_norm.weight")
        self.key_norm = weights.optional(f"{attention}.k_norm.weight")
        self.out = weights.linear(f"{attention}.o_proj")
        self.mlp_norm = weights.tensor(f"{layer}.post_attention_layernorm.weight")
        self.gate_and_up = weights.linear(f"{mlp}.gate_proj", f"{mlp}.up_proj")
        self.down = weights.linear(f"{mlp}.down_proj")

    def __call__(self, x: Tensor, turns: Tensor, layout: Layout, cache: Tensor) -> Tensor:
        qkv = self.qkv(_normalize(x, self.attention_norm, self.epsilon))
        qkv = qkv.view(x.shape[0], -1, self.head_size)
        queries, keys_and_values = qkv.split_with_sizes([self.heads, 2 * self.kv_heads], dim=1)
        if self.query_norm is not None:
            keys = keys_and_values[:, : self.kv_heads]
            queries.copy_(_normalize(queries, self.query_norm, self.epsilon))
            keys.copy_(_normalize(keys, self.key_norm, self.epsilon))
        _rotate(qkv[:, : self.heads + self.kv_heads], turns)
        x = self.out(layout.attend(queries, keys_and_values, cache)).add_(x)
        gate, up = self.gate_and_up(_normalize(x, self.mlp_norm, self.epsilon)).chunk(2, dim=1)
        return self.down(F.silu(gate).mul_(up)).add_(x)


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
        self._table: Tensor
        self._norm: Tensor | None
        self._unembed: Linear
        if target is None:
            self._table = weights.tensor("embed_tokens.weight")
            self._norm = weights.tensor("norm.weight")
            self._unembed = weights.linear("embed_tokens" if checkpoint.is_tied else "lm_head")
        else:
            table = weights.optional("embed_tokens.weight")
            self._table = target._table if table is None else table
            self._norm = weights.optional("norm.weight")
            has_own = "lm_head.weight" in checkpoint
            self._unembed = weights.linear("lm_head") if has_own else target._unembed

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
        """The hidden state after each of the flat `ids`. A head also reads the one before it."""
        x = F.embedding(ids, self._table)
        if self._fuse is not None and hidden is not None:
            x = self._fuse(torch.cat([x, hidden], dim=1))
        angles = layout.positions[:, None, None] * self._frequencies
        turns = torch.complex(angles.cos(), angles.sin())
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            x = layer(x, turns, layout, layer_cache)
        return _normalize(x, self._norm, self.checkpoint.norm_epsilon)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._unembed(hidden).float()
