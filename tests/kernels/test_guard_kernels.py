"""Each Triton kernel equals its PyTorch twin, and both equal the rule as plain Python says it."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tokensan.kernels.guard.board import SITES, STALE, Board, Health, Repair
from tokensan.kernels.guard.interface import BLOCK, Rows, Sampled
from tokensan.kernels.guard.torch_kernels import TorchKernels
from tokensan.kernels.guard.triton_kernels import LOGITS_BLOCK, TritonKernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
V = 10
BUFFER, SITE = 1, 3

token = st.one_of(st.integers(0, V - 1), st.sampled_from([-1, -1, V, V + 1, -88214, 2**31 - 1]))
repairs = st.sampled_from(Repair)
dtypes = st.sampled_from([torch.int32, torch.int64])
strides = st.sampled_from([1, 3])


def tensor(values, dtype=torch.int32, stride=1):
    """`values` laid out with gaps that hold a bad id, so that a wrong stride is seen."""
    dense = torch.tensor(values, dtype=dtype, device=DEVICE)
    spread = torch.full((*dense.shape, stride), -7, dtype=dtype, device=DEVICE)
    spread[..., 0] = dense
    return spread[..., 0]


def ends_of(lengths):
    return tensor(list(itertools.accumulate(lengths)))


def on_both(repair, check):
    """Runs `check` on each backend. Returns its result and the findings, which must agree."""
    results = []
    for backend in (TorchKernels, lambda board: TritonKernels(board, DEVICE)):
        board = Board(2, 8, pinned=DEVICE.type == "cuda")
        kernels = backend(board)
        kernels.begin(repair, BUFFER)
        result = check(kernels)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        assert board.dirty_sites(0) == []
        findings = {site: board.take(BUFFER, site) for site in board.dirty_sites(BUFFER)}
        assert board.is_clean()
        results.append((result, findings))
    assert results[0] == results[1]
    return results[0]


def repaired(value, repair, substitute=0):
    return {Repair.NONE: value, Repair.CLAMP: min(max(value, 0), V - 1)}.get(repair, substitute)


def firsts(findings):
    return [(each.row, each.column, each.value, each.bad_ids) for each in findings]


@settings(max_examples=40)
@given(st.data(), repairs, dtypes, strides, st.sampled_from([0, -1]))
def test_flat_ids_follow_the_rule(data, repair, dtype, stride, no_draft):
    rows = data.draw(st.lists(st.lists(token, min_size=1, max_size=11), min_size=1, max_size=4))
    exempt = [data.draw(st.integers(0, 2)) for _ in rows]
    drafts = [data.draw(st.integers(0, len(row) - 1)) for row in rows]
    stale = [data.draw(st.integers(0, len(row) - 1)) for row in rows]
    expected_ids, expected_findings = [], []
    for number, row in enumerate(rows):
        bad = []
        for column, value in enumerate(row):
            is_draft = column >= len(row) - drafts[number]
            legal = 0 <= value < V or column < exempt[number] or (is_draft and value == -1)
            expected_ids.append(value if legal else repaired(value, repair, no_draft * is_draft))
            bad += [] if legal else [column]
        expected_findings += [(number, bad[0], row[bad[0]], len(bad))] if bad else []

    def check(kernels):
        ids = tensor([*itertools.chain(*rows)], dtype, stride)
        layout = Rows(
            ends=ends_of(map(len, rows)),
            exempt=tensor(exempt),
            logit_ends=ends_of(count + 1 for count in drafts),
            no_draft=no_draft,
            sequence_lengths=tensor([100 + number for number in range(len(rows))]),
            last_live=(ends_of(map(len, rows)) - tensor(stale) - 1).long(),
        )
        kernels.check_ids(SITE, ids, V, layout)
        return ids.tolist()

    ids, findings = on_both(repair, check)
    assert ids == expected_ids
    assert firsts(findings.get(SITE, [])) == expected_findings
    for each in findings.get(SITE, []):
        is_stale = each.column >= each.length - stale[each.row]
        assert each.owned_rows == (STALE if is_stale else len(rows))


@settings(max_examples=20)
@given(st.lists(st.tuples(token, token, token), min_size=1, max_size=4), repairs, strides)
def test_rows_of_drafts_may_hold_the_placeholder(rows, repair, stride):
    def check(kernels):
        ids = tensor(rows, stride=stride)
        kernels.check_ids(SITE, ids, V, Rows(all_drafts=True, no_draft=-1))
        return ids.tolist()

    ids, findings = on_both(repair, check)
    assert ids == [[v if -1 <= v < V else repaired(v, repair, -1) for v in row] for row in rows]
    bad_rows = [number for number, row in enumerate(rows) if any(not -1 <= v < V for v in row)]
    assert [each.row for each in findings.get(SITE, [])] == bad_rows


LOGITS = {
    Health.HEALTHY: [0.5, -math.inf, 2.0],
    Health.ALL_MASKED: [-math.inf] * 3,
    Health.INFINITE: [0.0, math.inf, -math.inf],
    Health.NAN: [math.inf, math.nan, 1.0],
}
health = st.sampled_from([Health.HEALTHY] * 6 + list(LOGITS))


@settings(max_examples=20)
@given(st.data(), repairs, dtypes, strides, st.booleans())
def test_sampled_rows_keep_their_valid_prefix_and_are_never_emptied(
    data, repair, dtype, stride, counted
):
    rows = data.draw(st.lists(st.tuples(token, token, token), min_size=1, max_size=2))
    states = [[data.draw(health) for _ in row] for row in rows]
    discarded = [data.draw(st.sampled_from([False, False, False, True])) for _ in rows]
    if counted:
        lengths = [data.draw(st.integers(0, 3)) for _ in rows]
    else:
        lengths = [(*row, -1).index(-1, 1) for row in rows]

    expected_ids, expected_counts, expected_findings = [], [], []
    for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        live = range(0 if discarded[number] else length)
        bad = [c for c in live if not 0 <= row[c] < V or states[number][c] != Health.HEALTHY]
        row = list(row)
        if bad:
            expected_findings.append((number, bad[0], row[bad[0]], states[number][bad[0]]))
        if bad and repair is Repair.CLAMP:
            row[:length] = [repaired(value, repair) for value in row[:length]]
        if bad and repair is Repair.REPLACE:
            kept = row[: bad[0]] or [0]
            row, length = kept + [-1] * (3 - len(kept)), len(kept)
        expected_ids.append(row)
        expected_counts.append(length)

    def check(kernels):
        ids = tensor(rows, dtype, stride)
        counts, rejected = tensor(lengths), tensor([3 - length for length in lengths])
        verified = [LOGITS[state] for row in states for state in row[:2]]
        kernels.scan_logits(tensor(verified, torch.float32, stride), last=False)
        kernels.scan_logits(tensor([LOGITS[row[2]] for row in states], torch.float16), last=True)
        sampled = Sampled(
            counts=counts if counted else None,
            rejected=rejected if counted else None,
            discarded=tensor(discarded, torch.bool),
            logit_ends=ends_of([2] * len(rows)),
        )
        kernels.check_sampled(SITE, ids, V, sampled)
        return ids.tolist(), counts.tolist(), rejected.tolist()

    (ids, counts, rejected), findings = on_both(repair, check)
    assert ids == expected_ids
    found = [(each.row, each.column, each.value, each.health) for each in findings.get(SITE, [])]
    assert found == expected_findings
    if counted:
        assert counts == expected_counts
        assert rejected == [3 - count for count in expected_counts]


@pytest.mark.parametrize(
    ("repair", "source", "places", "counts"),
    [
        (Repair.NONE, [1, V, 2, 3, 4, 5, V, 6], [[0, 2, 3], [4, 6, 7]], [3, 3]),
        (Repair.CLAMP, [1, V, 2, 3, 4, 5, V - 1, 6], [[0, 2, 3], [4, 6, 7]], [3, 3]),
        (Repair.REPLACE, [1, V, 2, 0, 4, 5, 0, 0], [[0, 2, -1], [4, -1, -1]], [2, 1]),
    ],
)
def test_of_a_tree_of_drafts_only_the_accepted_path_counts(repair, source, places, counts):
    def check(kernels):
        nodes = tensor([1, V, 2, 3, 4, 5, V, 6])
        path, lengths = tensor([[0, 2, 3], [4, 6, 7]]).contiguous(), tensor([3, 3])
        states = [Health.NAN if node in (1, 3, 5) else Health.HEALTHY for node in range(8)]
        kernels.scan_logits(tensor([LOGITS[each] for each in states], torch.float32), last=False)
        kernels.check_sampled(SITE, nodes[path], V, Sampled(lengths, places=path, source=nodes))
        return nodes.tolist(), path.tolist(), lengths.tolist()

    result, findings = on_both(repair, check)
    assert result == (source, places, counts)
    found = [(each.column, each.value, each.health) for each in findings[SITE]]
    assert found == [(2, 3, Health.NAN), (1, V, Health.HEALTHY)]


@pytest.mark.parametrize("repair", Repair)
def test_only_broken_logits_are_zeroed_and_they_still_count(repair):
    rows = [LOGITS[each] for each in (Health.NAN, Health.HEALTHY, Health.ALL_MASKED)]

    def check(kernels):
        logits = tensor(rows, torch.float32, stride=2)
        kernels.scan_logits(logits, last=True, repair=True)
        kernels.check_sampled(SITE, tensor([[1], [1], [1]]), V, Sampled())
        return [bool(row.eq(0).all()) for row in logits], logits[1].tolist()

    (zeroed, healthy), findings = on_both(repair, check)
    assert zeroed == [repair is not Repair.NONE, False, repair is not Repair.NONE]
    assert healthy == list(rows[1]) and [each.row for each in findings[SITE]] == [0, 2]


@pytest.mark.parametrize("has_last_rows", [False, True])
def test_a_nan_that_sampling_hid_is_found_in_the_models_logits(has_last_rows):
    """Each request has a draft. The third's NaN lies past its rejection."""
    raw = [Health.HEALTHY, Health.NAN, Health.INFINITE, Health.HEALTHY, Health.HEALTHY, Health.NAN]

    def logits(states):
        return tensor([LOGITS[each] for each in states], torch.float32)

    def check(kernels):
        kernels.scan_model_logits(logits(raw[:2]))
        kernels.scan_model_logits(logits(raw[2:]), first_row=2)
        rows = 1 if has_last_rows else 2
        kernels.scan_logits(logits([Health.HEALTHY] * 3 * rows), last=False)
        if has_last_rows:
            kernels.scan_logits(logits([Health.ALL_MASKED, *[Health.HEALTHY] * 2]), last=True)
        ids = tensor([[1, 2], [3, 4], [5, -1]])
        kernels.check_sampled(SITE, ids, V, Sampled(logit_ends=ends_of([rows] * 3)))
        return ids.tolist()

    ids, findings = on_both(Repair.REPLACE, check)
    assert ids == [[1, -1], [0, -1], [5, -1]]
    assert [each.health for each in findings[SITE]] == [Health.MODEL_NAN, Health.MODEL_INFINITE]


@settings(max_examples=15)
@given(st.data(), st.sampled_from([torch.float32, torch.float16]), strides)
def test_hidden_states_that_are_not_finite_are_found_by_request(data, dtype, stride):
    lengths = data.draw(st.lists(st.sampled_from([1, 17, 300]), min_size=1, max_size=3))
    states = tensor([[65000.0] * 260] * (sum(lengths) + 1), dtype, stride)
    states[-1] = math.nan  # padding
    tokens = data.draw(st.lists(st.integers(0, sum(lengths) - 1), max_size=2))
    for each in tokens:
        value = data.draw(st.sampled_from([math.nan, math.inf, -math.inf]))
        states[each, data.draw(st.sampled_from([0, 259]))] = value

    def check(kernels):
        kernels.check_hidden_states(SITE, states, ends_of(lengths))

    _, findings = on_both(Repair.REPLACE, check)
    owners = [row for row, length in enumerate(lengths) for _ in range(length)]
    assert [each.row for each in findings.get(SITE, [])] == sorted({owners[n] for n in tokens})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_logit_in_the_last_partial_block_decides_a_row(dtype):
    logits = torch.full((3, LOGITS_BLOCK * 33 + 5), -math.inf, dtype=dtype, device=DEVICE)
    logits[0, -1] = -3.0
    logits[2, :-1], logits[2, -1] = 1.0, math.nan

    def check(kernels):
        kernels.scan_logits(logits[:1], last=True)
        kernels.scan_logits(logits[1:], last=True, first_row=1)
        kernels.check_sampled(SITE, tensor([[1], [1], [1]]), V, Sampled())

    _, findings = on_both(Repair.NONE, check)
    assert [(f.row, f.health) for f in findings[SITE]] == [(1, Health.ALL_MASKED), (2, Health.NAN)]


@settings(max_examples=30)
@given(st.data(), repairs, dtypes, strides, st.sampled_from([0, 1]))
def test_a_lookup_gets_safe_ids_and_finds_their_owners(data, repair, dtype, stride, role):
    lengths = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    values = data.draw(st.lists(token, min_size=1, max_size=11))
    if len(values) >= sum(lengths):
        owners = [row for row, length in enumerate(lengths) for _ in range(length)]
    else:
        owners = list(range(len(lengths))) if role and len(values) >= len(lengths) else []
    owners += [None] * len(values)

    def check(kernels):
        inputs = tensor([0] * sum(lengths))
        kernels.check_ids(0, inputs, V, Rows(ends=ends_of(lengths)), layout_role=role)
        ids = tensor(values, dtype, stride)
        safe, _ = kernels.check_lookup(SITE, ids, V, owned=True)
        assert ids.tolist() == values
        return safe.tolist()

    safe, findings = on_both(repair, check)
    assert safe == [value if 0 <= value < V else repaired(value, repair) for value in values]
    blamed = {f.row if f.row < f.owned_rows else None for f in findings.get(SITE + role, [])}
    assert blamed == {owners[index] for index, value in enumerate(values) if not 0 <= value < V}


@pytest.mark.parametrize("owned", [False, True])
def test_a_long_lookup_is_covered_to_its_last_id(owned):
    values = [1] * (BLOCK * 9 + 1)
    values[BLOCK + 2], values[-1] = 2**32 + 3, -1

    def check(kernels):
        safe, _ = kernels.check_lookup(SITE, tensor(values, torch.int64), V, owned=owned)
        return safe.tolist()

    safe, findings = on_both(Repair.REPLACE, check)
    assert safe == [value if value == 1 else 0 for value in values]
    places = [(each.start + each.column, each.value) for each in findings[SITE]]
    assert places == [(BLOCK + 2, 2**32 + 3), (len(values) - 1, -1)]


def test_every_row_of_every_site_keeps_its_first_finding():
    def check(kernels):
        for site, value in itertools.product((0, SITES - 1), (V, V + 1)):
            kernels.check_ids(site, tensor([value] * 7), V, Rows())

    _, findings = on_both(Repair.REPLACE, check)
    for site in (0, SITES - 1):
        assert firsts(findings[site]) == [(row, 0, V, 1) for row in range(7)]
