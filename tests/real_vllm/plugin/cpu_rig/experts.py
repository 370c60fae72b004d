"""The two kernels of a mixture of experts, in plain PyTorch. vLLM's own layers call them."""

import torch
from torch.nn.functional import silu
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)


def install():
    _custom_ops.topk_softmax = topk_softmax
    UnquantizedFusedMoEMethod.apply = apply_experts
    UnquantizedFusedMoEMethod.is_monolithic = False


def topk_softmax(weights, ids, _token_indices, logits, renormalize=False, *args, **kwargs):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)


def apply_experts(self, layer, x, topk_weights, topk_ids, **shared):
    output = torch.zeros_like(x)
    local_ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
    for expert, (gate_and_up, down) in enumerate(
        zip(layer.w13_weight, layer.w2_weight, strict=True)
    ):
        tokens, choices = torch.where(local_ids == expert)
        gate, up = (x[tokens] @ gate_and_up.T).chunk(2, dim=-1)
        output[tokens] += (silu(gate) * up) @ down.T * topk_weights[tokens, choices, None].to(x)
    return output
