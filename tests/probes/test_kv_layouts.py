"""vLLM's KV layouts that the CPU rigs do not have, with the shapes of its attention backends."""

from types import SimpleNamespace

import pytest
import torch

from tokensan.probes.adapters.vllm.kv import layouts

BLOCKS, SLOTS, HEADS, SIZE = 6, 16, 3, 8
SPEC = SimpleNamespace(block_size=SLOTS, num_kv_heads=HEADS, head_size=SIZE)
# Each is made from [kernel blocks, slots, heads, keys or values, size].
LAYOUTS = {
    "FlashAttention 0.17": lambda plain: plain.permute(3, 0, 1, 2, 4),
    "FlashInfer 0.17": lambda plain: plain.permute(0, 3, 1, 2, 4),
    "0.36": lambda plain: plain.flatten(3).transpose(1, 2),
}


@pytest.mark.parametrize("kernel_blocks", [1, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_are_read_in_order_and_zeroed_alone(layout, kernel_blocks):
    plain = torch.rand(BLOCKS, SLOTS, HEADS, 2, SIZE) + 1
    cache = LAYOUTS[layout](plain.view(BLOCKS * kernel_blocks, -1, HEADS, 2, SIZE))
    entries = layouts.read(cache, BLOCKS, [4, 1], SPEC)
    assert torch.equal(entries, plain[[4, 1]].flatten(3).flatten(0, 1))
    layouts.zero(cache, BLOCKS, torch.tensor([4, 1]))
    assert plain.flatten(1).any(1).tolist() == plain.flatten(1).all(1).tolist()
    assert plain.flatten(1).any(1).tolist() == [True, False, True, True, False, True]


@pytest.mark.parametrize("is_block_compact", [True, False])
def test_an_extensible_cache_has_the_right_block_zeroed(is_block_compact):
    """Unless blocks are outermost, a layer's tensor spans all that is reserved, as on ROCm."""
    cache = torch.ones(BLOCKS if is_block_compact else 2 * BLOCKS, HEADS, SLOTS, 2 * SIZE)
    layout = SimpleNamespace(is_block_compact=is_block_compact)
    runner = SimpleNamespace(
        extensible_kv_cache=SimpleNamespace(capacity_blocks=2 * BLOCKS),
        cache_config=SimpleNamespace(get_resolved_kv_cache_layout=lambda: layout),
        kv_cache_config=SimpleNamespace(num_blocks=BLOCKS),
    )
    layouts.zero(cache, layouts.blocks_spanned(runner), torch.tensor([2]))
    assert (cache == 0).flatten(1).any(1).nonzero().tolist() == [[2]]


def test_mla_has_one_latent_for_each_position():
    cache = torch.rand(BLOCKS, SLOTS, SIZE)
    assert torch.equal(layouts.read(cache, BLOCKS, [2], SPEC)[:, 0], cache[2])


@pytest.mark.parametrize(
    "cache",
    [
        torch.ones(BLOCKS, HEADS, SLOTS, 2 * SIZE).to(torch.float8_e4m3fn),
        torch.ones(BLOCKS, HEADS, SLOTS, 2 * SIZE, dtype=torch.uint8),
        torch.ones(BLOCKS, 5, 7),
    ],
    ids=["fp8", "fp8 as bytes", "a recurrent state"],
)
def test_other_caches_are_zeroed_and_not_read(cache):
    assert layouts.read(cache, BLOCKS, [2], SPEC) is None
    layouts.zero(cache, BLOCKS, torch.tensor([2]))
    assert cache.float().flatten(1).any(1).tolist() == [True, True, False, True, True, True]
