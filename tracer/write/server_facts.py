"""Records how a server is set up, for its bug reports and so that advice fits it."""

import os
from typing import NamedTuple

from tokensan.tracer.records import Event
from tokensan.tracer.settings import settings
from tokensan.tracer.text import hub_name
from tokensan.tracer.write.writer import emit


class ServerFacts(NamedTuple):
    engine: str  # "vllm", "sglang" or "builtin"
    checkpoint: str  # as the user gave it; only its name is recorded
    dtype: str
    kv_dtype: str
    eager: bool  # nothing is compiled, and no graph is captured
    async_scheduling: bool
    quantization: str | None = None
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    drafter: str | None = None  # the method
    draft_checkpoint: str | None = None
    draft_tokens: int | None = None


def record_server(facts: ServerFacts) -> None:
    """Write the `server_facts` record. Call it once, in the process that writes outcomes."""
    recorded = facts._replace(
        checkpoint=checkpoint_name(facts.checkpoint),
        draft_checkpoint=facts.draft_checkpoint and checkpoint_name(facts.draft_checkpoint),
        dtype=facts.dtype.removeprefix("torch."),
        kv_dtype=facts.kv_dtype.removeprefix("torch."),
    )
    emit(Event.SERVER, server=recorded._asdict(), settings=settings_in_force())


def settings_in_force() -> dict[str, object]:
    """Return the settings that a report might otherwise propose."""
    names = ("recover", "nan_origin", "logits", "check_indices", "breaker")
    return {
        **{name: getattr(settings(), name) for name in names},
        "launch_blocking": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
    }


def checkpoint_name(model: str) -> str:
    """Return a model's name on the hub, or else the last part of its path or URL."""
    if cached := hub_name(model):
        return cached
    if os.path.exists(model):
        return os.path.basename(os.path.abspath(model))
    is_on_the_hub = model.count("/") == 1 and model[0].isalnum()
    return model if is_on_the_hub else os.path.basename(model.rstrip("/"))
