"""The engine's options. `tokensan serve` has a flag for each."""

from dataclasses import dataclass

from tokensan.engine.errors import ConfigError

DEFAULT_MAX_MODEL_LEN = 8192
METHODS = ("draft_model", "eagle", "ngram")
DEFECTS = ("recovered-tail", "async-output")


@dataclass(frozen=True)
class EngineConfig:
    model: str
    served_model_name: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    seed: int = 0
    max_model_len: int | None = None
    max_num_seqs: int = 32
    max_num_batched_tokens: int = 512
    max_queued_requests: int = 1024
    block_size: int = 16
    num_blocks: int | None = None
    enable_prefix_caching: bool = True
    async_scheduling: bool = True
    speculative_method: str | None = None
    draft_model: str | None = None
    num_speculative_tokens: int = 4
    recovery_tile: int = 8192
    defect: str | None = None

    def __post_init__(self) -> None:
        if self.method in ("draft_model", "eagle") and not self.draft_model:
            raise ConfigError(f"--speculative-method {self.method} needs --draft-model")
        if self.method == "ngram" and self.draft_model:
            raise ConfigError("--speculative-method ngram takes no --draft-model")
        if self.recovery_tile < 1 or self.recovery_tile & (self.recovery_tile - 1):
            raise ConfigError(f"--recovery-tile must be a power of two, not {self.recovery_tile}")
        if self.defect == "recovered-tail" and not self.draft_model:
            raise ConfigError("--defect recovered-tail ends in a drafter: add --draft-model")
        if self.defect == "async-output" and not (self.method and self.async_scheduling):
            raise ConfigError("--defect async-output needs async scheduling and speculation")

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def method(self) -> str | None:
        return self.speculative_method or ("draft_model" if self.draft_model else None)

    @property
    def num_drafts(self) -> int:
        return self.num_speculative_tokens if self.method else 0
