"""`tokensan serve`: the built-in engine."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import click

from tokensan.cli.extras import require_engine
from tokensan.engine.config import DEFAULT_MAX_MODEL_LEN, DEFECTS, METHODS, EngineConfig
from tokensan.engine.errors import ConfigError
from tokensan.tracer.write.runs import ENGINE_STOPPED_STATUS

_COUNT, _PORT = click.IntRange(min=1), click.IntRange(0, 65535)
_DTYPES = ("auto", "float32", "bfloat16", "float16")


def _option(flag: str, kind: Any, help: str, name: str | None = None) -> Callable[[Any], Any]:
    """Return the flag for a field of `EngineConfig`, which has the defaults."""
    name = name or flag.partition("/")[0].removeprefix("--").replace("-", "_")
    kind = click.Choice(kind) if isinstance(kind, tuple) else kind
    default = getattr(EngineConfig, name)
    return click.option(flag, name, type=kind, default=default, show_default=True, help=help)


@click.command()
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option("--port", type=_PORT, default=8000, show_default=True, help="0 takes a free one.")
@click.option("--grpc-port", type=_PORT, help="Also serve vLLM's gRPC API.")
@_option("--served-model-name", str, "The name that clients ask for, if not MODEL.")
@_option("--device", ("auto", "cpu", "cuda"), "auto is a GPU if there is one.")
@_option("--dtype", _DTYPES, "auto is the checkpoint's on a GPU, float32 on a CPU.")
@_option("--seed", click.IntRange(0, 2**63 - 1), "For requests with none of their own.")
@_option("--max-model-len", _COUNT, f"If not the model's, up to {DEFAULT_MAX_MODEL_LEN}.")
@_option("--max-num-seqs", _COUNT, "Requests that run at once.")
@_option("--max-num-batched-tokens", _COUNT, "Tokens a step; longer prompts go in chunks.")
@_option("--max-queued-requests", click.IntRange(min=0), "Any more are refused with 429.")
@_option("--block-size", _COUNT, "Tokens in a block of the KV cache.")
@_option(
    "--num-gpu-blocks-override", _COUNT, "Blocks of the KV cache, on any device.", "num_blocks"
)
@_option("--enable-prefix-caching/--no-enable-prefix-caching", bool, "Reuse the KV of prefixes.")
@_option("--async-scheduling/--no-async-scheduling", bool, "Plan a step while the last one runs.")
@_option("--draft-model", str, "A smaller model with the same vocabulary, or an EAGLE head.")
@_option("--speculative-method", METHODS, "With --draft-model, draft_model unless set.")
@_option("--num-speculative-tokens", click.IntRange(1, 32), "Drafts a step.")
@_option("--recovery-tile", _COUNT, "Lanes in a tile of the recovery kernel.")
@_option("--defect", DEFECTS, "Swap in a historical mistake.")
def serve(host: str, port: int, grpc_port: int | None, **options: Any) -> None:
    """Serve MODEL with the built-in engine, unguarded unless `tokensan run` wraps it.

    MODEL is a Llama, Qwen2 or Qwen3 checkpoint: a Hugging Face name, or a folder.
    """
    require_engine()
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("tokensan.engine")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        config = EngineConfig(**options)
        from tokensan.engine.server import main

        survived = main.serve(config, host, port, grpc_port)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    sys.exit(0 if survived else ENGINE_STOPPED_STATUS)
