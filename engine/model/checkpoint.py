"""A Hugging Face checkpoint: where it is, what shape it has, and its weights."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tokensan.engine.errors import ConfigError

ARCHITECTURES = ("llama", "qwen2", "qwen3")


def locate(model: str) -> Path:
    """Return the folder of a model given by path or by name, downloaded if need be."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{model} is not a folder and could not be downloaded: {reason}"
        ) from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None


class Checkpoint:
    def __init__(self, model: str) -> None:
        self.name = model
        self.folder = locate(model)
        config = self._config = read_json(self.folder / "config.json")
        if (kind := config.get("model_type")) not in ARCHITECTURES:
            raise ConfigError(f"{model} is of type {kind}; supported: {', '.join(ARCHITECTURES)}")
        if config.get("use_sliding_window") or config.get("quantization_config"):
            raise ConfigError(f"{model}: sliding windows and quantization are not supported")
        if config.get("hidden_act", "silu") != "silu":
            raise ConfigError(f"{model}: the activation {config['hidden_act']} is not supported")
        try:
            self.vocab_size: int = config["vocab_size"]
            self.hidden_size: int = config["hidden_size"]
            self.num_layers: int = config["num_hidden_layers"]
            self.num_heads: int = config["num_attention_heads"]
            self.max_positions: int = config["max_position_embeddings"]
        except KeyError as error:
            raise ConfigError(f"the config.json of {model} lacks {error}") from None
        self.num_kv_heads: int = config.get("num_key_value_heads") or self.num_heads
        self.head_size: int = config.get("head_dim") or self.hidden_size // self.num_heads
        self.norm_epsilon: float = config.get("rms_norm_eps", 1e-6)
        self.is_tied: bool = config.get("tie_word_embeddings", False)
        self.dtype: str = config.get("dtype") or config.get("torch_dtype") or "float32"
        self._files: dict[str, tuple[Any, str]] = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            try:
                file: Any = safe_open(path, "pt")
            except SafetensorError as error:
                raise ConfigError(f"cannot read {path}: {error}") from None
            keys = file.keys()
            self._files |= {key.removeprefix("model."): (file, key) for key in keys}
        if not self._files:
            raise ConfigError(f"{model} has no .safetensors file")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise ConfigError(f"{self.name} lacks the weight {name}")
        file, key = self._files[name]
        weight: Tensor = file.get_tensor(key)
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def rows_of(self, name: str) -> int:
        file, key = self._files[name]
        return int(file.get_slice(key).get_shape()[0])

    def eos_token_ids(self) -> frozenset[int]:
        generation = read_json(self.folder / "generation_config.json", optional=True)
        ids: set[int] = set()
        for entry in (self._config.get("eos_token_id"), generation.get("eos_token_id")):
            ids.update([entry] if isinstance(entry, int) else entry or ())
        return frozenset(ids)

    def rope_frequencies(self) -> Tensor:
        rope = self._config.get("rope_parameters") or self._config.get("rope_scaling") or {}
        base = rope.get("rope_theta") or self._config.get("rope_theta", 10000.0)
        exponents = torch.arange(0, self.head_size, 2).float() / self.head_size
        frequencies: Tensor = 1.0 / base**exponents
        kind = rope.get("rope_type") or rope.get("type", "default")
        if kind == "default":
            return frequencies
        slowed: Tensor = frequencies / rope.get("factor", 1.0)
        if kind == "linear":
            return slowed
        if kind == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            return torch.lerp(slowed, frequencies, ((turns - low) / (high - low)).clamp(0, 1))
        raise ConfigError(f"{self.name}: RoPE scaling of type {kind} is not supported")
