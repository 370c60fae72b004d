"""The engine: a scheduler and a runner, and the two loops that join them."""

from collections.abc import Iterable

import torch

from tokensan.engine.config import DEFAULT_MAX_MODEL_LEN, EngineConfig
from tokensan.engine.defects import with_defect
from tokensan.engine.errors import ConfigError
from tokensan.engine.hooks import Hooks
from tokensan.engine.model.checkpoint import Checkpoint
from tokensan.engine.model.decoder import Decoder
from tokensan.engine.parts import Parts
from tokensan.engine.runner import Launched, Runner
from tokensan.engine.sampling.params import SamplingParams
from tokensan.engine.scheduling.request import Origin, Output, Request
from tokensan.engine.scheduling.scheduler import Scheduler
from tokensan.engine.tokenizer import Tokenizer

_CPU_CACHE_BYTES = 2 << 30
_GPU_CACHE_SHARE = 0.6  # of the memory that the weights leave


class Engine:
    """One thread drives it. Only `new_request` may be called from others."""

    def __init__(self, config: EngineConfig, parts: Parts | None = None) -> None:
        self.config = config
        self.device = _device(config.device)
        checkpoint = Checkpoint(config.model)
        self.vocab_size = checkpoint.vocab_size
        self.max_model_len = _max_model_len(config, checkpoint)
        backend = "triton" if self.device.type == "cuda" else "torch"
        parts = parts or Parts.of(backend)
        if config.defect:
            tile = config.recovery_tile
            parts = with_defect(parts, config.defect, backend, self.vocab_size, tile)
        self.tokenizer = Tokenizer(checkpoint.folder, self.vocab_size, checkpoint.eos_token_ids())
        natural = checkpoint.dtype if self.device.type == "cuda" else "float32"
        dtype = getattr(torch, natural if config.dtype == "auto" else config.dtype)
        target = Decoder(checkpoint, dtype, self.device)
        draft = _load_drafter(config, target)
        num_blocks = _num_blocks(config, self.max_model_len, target, draft)

        self.model = target
        self.hooks = Hooks()
        self.scheduler = Scheduler(config, num_blocks, self.hooks)
        self._runner = Runner(config, target, draft, num_blocks, parts, self.hooks)
        self.cache = self._runner.cache  # for each layer, [slots, 2 * KV heads, head size]
        self._in_flight: Launched | None = None
        self.hooks.listen_to_registered(self)

    def new_request(
        self, prompt: str | list[int], params: SamplingParams, origin: Origin | None = None
    ) -> Request:
        """Make a request for `scheduler.add`, or raise `RequestError` if it cannot be served."""
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return Request(ids, params, origin or Origin("request"), self.tokenizer, self.max_model_len)

    def new_recomputation(self, token_ids: list[int]) -> Request:
        """Make a request for `scheduler.add_hidden` that only computes these tokens."""
        params = SamplingParams(temperature=0, max_tokens=1)
        return self.new_request(token_ids, params, Origin("recomputation"))

    def start_over(self, request: Request) -> None:
        """Serve a request that has ended once more, from its prompt."""
        fresh = self.new_request(request.prompt, request.params, request.origin)
        vars(request).update(vars(fresh), id=request.id)
        self.scheduler.add(request)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.requests) or self._in_flight is not None

    @torch.inference_mode()
    def step(self) -> list[Output]:
        try:
            if self.config.async_scheduling:
                self._overlapped_step()
            else:
                self._plain_step()
        except Exception as error:
            self.hooks.crash(error)
            raise
        return self.scheduler.take_outputs()

    def generate(self, requests: Iterable[Request]) -> list[Output]:
        """Run requests to their ends, with no server."""
        whole = {request.id: Output(request) for request in requests}
        for output in whole.values():
            self.scheduler.add(output.request)
        while self.is_busy:
            for output in self.step():
                whole[output.request.id].extend(output)
        return list(whole.values())

    def _plain_step(self) -> None:
        if plan := self.scheduler.schedule():
            self.scheduler.update(plan, self._runner.collect(self._runner.launch(plan)))

    def _overlapped_step(self) -> None:
        """Launch the next step first, so that the device has work while the host reads the last."""
        plan = self.scheduler.schedule()
        last, self._in_flight = self._in_flight, self._runner.launch(plan) if plan else None
        if last is not None:
            self.scheduler.update(last.plan, self._runner.collect(last))


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("--device cuda: PyTorch sees no GPU")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _max_model_len(config: EngineConfig, checkpoint: Checkpoint) -> int:
    if (config.max_model_len or 0) > checkpoint.max_positions:
        raise ConfigError(
            f"--max-model-len exceeds the model's {checkpoint.max_positions} positions"
        )
    return config.max_model_len or min(checkpoint.max_positions, DEFAULT_MAX_MODEL_LEN)


def _load_drafter(config: EngineConfig, target: Decoder) -> Decoder | None:
    if config.draft_model is None:
        return None
    is_head = config.method == "eagle"
    if config.draft_model == config.model and not is_head:
        return target
    checkpoint = Checkpoint(config.draft_model)
    for size in ("vocab_size", "hidden_size") if is_head else ("vocab_size",):
        theirs, ours = getattr(checkpoint, size), getattr(target.checkpoint, size)
        if theirs != ours:
            raise ConfigError(f"the drafter's {size} is {theirs}, and the model's is {ours}")
    return Decoder(checkpoint, target.dtype, target.device, target if is_head else None)


def _num_blocks(
    config: EngineConfig, max_model_len: int, target: Decoder, draft: Decoder | None
) -> int:
    longest = -(-(max_model_len + config.num_drafts) // config.block_size)
    if config.num_blocks is not None:
        if config.num_blocks < longest:
            raise ConfigError(
                f"a request of {max_model_len} tokens needs {longest} blocks, and there are "
                f"{config.num_blocks}: lower --max-model-len"
            )
        return config.num_blocks
    budget = _CPU_CACHE_BYTES
    if target.device.type == "cuda":
        budget = int(torch.cuda.mem_get_info(target.device)[0] * _GPU_CACHE_SHARE)
    per_slot = target.bytes_per_slot + (draft.bytes_per_slot if draft else 0)
    return max(
        longest, min(budget // (per_slot * config.block_size), longest * config.max_num_seqs)
    )
