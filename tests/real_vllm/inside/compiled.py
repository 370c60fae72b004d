"""Runs in a rig: vLLM's embedding layer under vLLM's own compiler, caches included."""

import contextlib
import importlib
import os
import sys

import torch
from cpu_rig import compiler
from vllm import envs
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, CompilationMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

VOCAB = 1000  # stored as 1024 rows
POSITIONS = 4


@support_torch_compile
class RowNumbers(torch.nn.Module):
    """Embeds each id as its own number, so that the output shows which row was read."""

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(VOCAB, 1, params_dtype=torch.float32)
        self.embed_tokens.weight.data[:, 0] = torch.arange(len(self.embed_tokens.weight))
        self.wpe = torch.nn.Embedding.from_pretrained(torch.zeros(POSITIONS, 1))  # as GPT-2 has

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.embed_tokens(input_ids) + self.wpe(torch.arange(input_ids.shape[0]))


def embed(llm, ids, environment, cache_dir="", kept_apart=True):
    """Compiles on clean ids, or loads what was compiled, then looks up `ids`."""
    compiler.install()
    os.environ.update(environment)
    envs.disable_envs_cache()
    if not kept_apart:
        importlib.import_module("vllm.compilation.backends")  # a later import would attach again
        from tokensan.probes.adapters.vllm.layers import compile_cache
        from tokensan.probes.attaching.patching import detach

        detach(compile_cache.PROBES)
    compilation = CompilationConfig(
        mode=CompilationMode.VLLM_COMPILE,
        backend="inductor",
        cudagraph_mode="NONE",
        compile_sizes=[],
        cache_dir=cache_dir,
    )
    config = VllmConfig(compilation_config=compilation)
    with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
        model = RowNumbers(vllm_config=config)
        model(torch.tensor([1, 2, 3, 4], dtype=torch.int32))
        with _as_in_a_warm_up(), torch.profiler.profile() as profile:
            rows = model(torch.tensor(ids, dtype=torch.int32))
        with _records() as records, contextlib.suppress(IndexError, RuntimeError):
            model(torch.ones(POSITIONS + 1, dtype=torch.int32))
    if envs.VLLM_USE_AOT_COMPILE:
        cached = model.was_aot_compile_fn_loaded_from_disk
    else:
        cached = compilation_counter.num_cache_entries_updated == 0
    return {
        "rows": rows[:, 0].int().tolist(),
        "checks": sorted(event.name for event in profile.events() if "tokensan::" in event.name),
        "names_wpe": any("wpe" in str(each.get("module")) for each in records),
        "cached": cached,
    }


@contextlib.contextmanager
def _records():
    records = []
    if "tokensan.probes.sessions.session" in sys.modules:
        sys.modules["tokensan.probes"].add_listener(records.append)
    yield records


def _as_in_a_warm_up():
    """Outside the engine's steps and warm-up runs, the layer's probe repairs nothing."""
    module = sys.modules.get("tokensan.probes.sessions.session")
    return module.newest_session().dummy if module else contextlib.nullcontext()
