"""Runs in a rig: gives vLLM's embedding layers ids that no earlier probe has seen."""

import contextlib
import sys

import torch
from vllm.config import LoRAConfig, set_current_vllm_config
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

ROWS = 1000  # stored as 1024


def look_up(llm, name, ids, lora=False):
    """For each rank: the rows that were read, and the verdicts. Each id is its own request's."""
    return llm.collective_rpc(_look_up, args=(name, ids, lora))


def look_up_with_no_adapter(llm, ids):
    """As under a model runner that no adapter fits."""
    sys.modules["tokensan.probes.sessions.session"].sessions.clear()
    with set_current_vllm_config(llm.llm_engine.vllm_config):
        return _numbered_table()(torch.tensor(ids))[:, 0].int().tolist()


def _numbered_table():
    table = VocabParallelEmbedding(ROWS, 1, params_dtype=torch.float32)
    first = table.shard_indices.padded_org_vocab_start_index
    table.weight.data[:, 0] = first + torch.arange(len(table.weight))
    return table


def _look_up(worker, name, ids, lora):
    model = torch.nn.Module()
    with set_current_vllm_config(worker.vllm_config):
        table = _numbered_table()
        model.add_module(name, table)
        layer = _with_lora(table) if lora else table
        ids, verdicts = torch.tensor(ids), []
        with _step(ids, verdicts), torch.no_grad():
            rows = layer(ids)
    return rows[:, 0].int().tolist(), verdicts


def _with_lora(table):
    """Adds 5000 for a row of the second adapter. All requests use the first."""
    layer = VocabParallelEmbeddingWithLoRA(table)
    layer.create_lora_weights(2, LoRAConfig(max_lora_rank=1, lora_dtype=torch.float32))
    layer.lora_a_stacked[1] = 5000
    layer.lora_b_stacked[0] = 1
    punica = PunicaWrapperCPU(8, 8, "cpu")
    punica._embeddings_indices.zero_()
    punica._token_lora_indices.zero_()
    punica.indices_len = [2] * len(punica.indices_len)
    layer.set_mapping(punica)
    return layer


@contextlib.contextmanager
def _step(ids, verdicts):
    if "tokensan.probes.sessions.session" not in sys.modules:
        yield
        return
    from tokensan.probes import Event, Rows, Session, Site, Stamp, current_policy

    guard = Session(ids.device, max_requests=8, vocab_size=ROWS)
    request_ids = [f"request-{row}" for row in range(len(ids))]
    with guard.step(request_ids, stamp=Stamp(1, current_policy())) as step:
        one_each = Rows(ends=torch.arange(1, len(ids) + 1))
        step.check_inputs(Site(Event.MODEL_INPUTS, "test"), torch.zeros_like(ids), ROWS, one_each)
        yield
    for one in guard.collect(step):
        verdicts.append((one.request_id, str(one.label.cause), str(one.action)))
