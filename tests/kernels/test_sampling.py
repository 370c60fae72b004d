"""Each sampling kernel against its twin, and both against cases worked out on paper."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tokensan.kernels.sampling import (
    defect_torch,
    defect_triton,
    torch_kernels,
    triton_kernels,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAN = float("nan")
both = pytest.mark.parametrize("kernels", [torch_kernels, triton_kernels], ids=["torch", "triton"])
draft_counts = st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any)
seeds = st.integers(0, 2**16)
few = settings(max_examples=25)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def assert_twins_agree(name, *arguments, pair=(torch_kernels, triton_kernels)):
    arguments = [each.to(DEVICE) if torch.is_tensor(each) else each for each in arguments]
    expected, actual = (getattr(kernels, name)(*arguments) for kernels in pair)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@few
@given(draft_counts, st.integers(2, 40), st.sampled_from([4, 16, 64]), seeds)
def test_recovery_equals_its_twin(counts, vocab_size, tile, seed):
    torch.manual_seed(seed)
    logits = torch.randn(sum(counts), vocab_size)
    logits[torch.rand_like(logits) < 0.5] = -torch.inf
    logits[torch.rand(len(logits)) < 0.3] = -torch.inf
    noise = torch.empty(len(counts), vocab_size).exponential_()
    drafts = torch.randint(-1, vocab_size, (sum(counts),))
    arguments = logits.softmax(1), noise, drafts, torch.tensor(counts).cumsum(0), tile
    assert_twins_agree("sample_recovered_tokens", *arguments)
    defective = defect_torch, defect_triton
    assert_twins_agree("sample_recovered_tokens", *arguments, pair=defective)


@few
@given(draft_counts, seeds)
def test_rejection_equals_its_twin(counts, seed):
    torch.manual_seed(seed)
    total = sum(counts)
    assert_twins_agree(
        "rejection_sample",
        torch.randint(-1, 10, (total,)),
        torch.tensor(counts).cumsum(0),
        tensor([0.0, 0.8, 1.0, 1.0, 1.0, NAN])[torch.randint(6, (total,))],
        torch.rand(total),
        torch.randint(10, 20, (total,)),
        torch.randint(20, 30, (len(counts),)),
        max(counts) + 1,
    )


@few
@given(st.integers(1, 4), st.integers(1, 6), seeds)
def test_next_tokens_equal_their_twin(rows, width, seed):
    torch.manual_seed(seed)
    sampled, backup = torch.randint(-1, 11, (rows, width)), torch.randint(20, 30, (rows,))
    assert_twins_agree("prepare_next_token_ids_padded", sampled, torch.rand(rows) < 0.3, backup, 10)


@few
@given(st.lists(st.integers(1, 6) | st.just(300), min_size=1, max_size=4), st.integers(0, 1), seeds)
def test_rotation_equals_its_twin(lengths, extra, seed):
    torch.manual_seed(seed)
    lengths = torch.tensor(lengths)
    ids, next_ids = torch.randint(1, 99, (lengths.sum(),)), torch.randint(100, 199, lengths.shape)
    rejected = (torch.rand(len(lengths)) * lengths).long()
    assert_twins_agree("rotate_inputs", ids, lengths.cumsum(0), next_ids, rejected, extra)


@pytest.mark.parametrize(
    ("kernels", "tile", "from_broken_row"),
    [
        (torch_kernels, 4, 0),
        (triton_kernels, 4, 0),
        (defect_torch, 4, 10),
        (defect_triton, 4, 10),
        (defect_triton, 2, 0),
    ],
)
def test_only_the_defect_lets_a_padding_lane_win(kernels, tile, from_broken_row):
    probs = tensor([[NAN] * 10, [0.0] * 7 + [0.9, 0.0, 0.1]])
    recovered = kernels.sample_recovered_tokens(
        probs, tensor([[1.0] * 10]), tensor([3, 7]), tensor([2]), tile
    )
    assert recovered.tolist() == [from_broken_row, 9]


@both
def test_a_row_ends_at_its_first_rejection_or_with_the_bonus(kernels):
    rows = kernels.rejection_sample(
        tensor([1, 2, 3, 4, -1]),
        tensor([2, 4, 4, 5]),
        tensor([1.0, 0.6, 0.4, 1.0, 1.0]),
        tensor([0.5] * 5),
        tensor([11, 12, 13, 14, 15]),
        tensor([21, 22, 23, 24]),
        3,
    )
    assert rows.tolist() == [[1, 2, 21], [13, -1, -1], [23, -1, -1], [15, -1, -1]]


@both
def test_a_request_goes_on_from_the_end_of_its_valid_prefix(kernels):
    sampled = tensor([[4, 5, -1], [4, 10, 6], [10, -1, -1], [4, 5, 6]])
    next_ids, counts = kernels.prepare_next_token_ids_padded(
        sampled, tensor([False, False, False, True]), tensor([7, 7, 8, 9]), 10
    )
    assert (next_ids.tolist(), counts.tolist()) == ([5, 4, 8, 9], [2, 1, 0, 0])


@both
@pytest.mark.parametrize(
    ("extra", "expected"), [(0, ([2, 8, 0, 5, 9], [1, 4])), (1, ([1, 2, 8, 0, 4, 5, 9], [2, 6]))]
)
def test_the_next_token_follows_the_last_accepted_one(kernels, extra, expected):
    ids, last = kernels.rotate_inputs(
        tensor([1, 2, 3, 4, 5]), tensor([3, 5]), tensor([8, 9]), tensor([1, 0]), extra
    )
    assert (ids.tolist(), last.tolist()) == expected
