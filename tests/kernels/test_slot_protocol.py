"""No finding is lost, torn or left behind, however the host's reads fall between kernel stores.

The stores are those that the real kernel makes under Triton's interpreter. They are then applied
one at a time, between any two lines of `Board`'s reading code.
"""

import functools
import sys
from collections import deque
from unittest import mock

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpreterBuilder

from tokensan.kernels.guard.board import SLOT, Board, Repair
from tokensan.kernels.guard.interface import Rows
from tokensan.kernels.guard.triton_kernels import TritonKernels

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")

SITE, V = 2, 10
IDS = [[1, V, 2], [-5, 3, 4], [5, 6, 77]]
HOST = len(IDS)  # a turn is a row's number, for its program, or this

# Runs of turns, so that long stretches of either side are as likely as fine interleavings.
schedules = st.lists(st.tuples(st.integers(0, HOST), st.integers(1, 24)), max_size=30).map(
    lambda runs: [turn for turn, length in runs for _ in range(length)]
)


@functools.cache
def kernel_stores():
    """Each program's stores to the board, as (array, index, value), and the findings they make."""
    board, programs = Board(1, 4, pinned=False), [[] for _ in IDS]
    store = InterpreterBuilder.create_masked_store

    def record(builder, pointers, values, mask, *args, **kwargs):
        for pointer, value in zip(pointers.data.flat, values.data.flat, strict=True):
            for name, array in enumerate(board.place(SITE)[:2]):
                index = (int(pointer) - array.data_ptr()) // array.element_size()
                if 0 <= index < array.numel():
                    programs[builder.grid_idx[0]].append((name, index, int(value)))
        return store(builder, pointers, values, mask, *args, **kwargs)

    kernels = TritonKernels(board, torch.device("cpu"))
    kernels.begin(Repair.REPLACE, 0)
    with mock.patch.object(InterpreterBuilder, "create_masked_store", record):
        kernels.check_ids(SITE, torch.tensor(IDS), V, Rows())
    assert [len(stores) for stores in programs] == [SLOT + 1] * len(IDS)
    return programs, board.take(0, SITE)


def findings_under(schedule, programs):
    """What a host gets that polls as the guard does, and once more when the kernel has ended."""
    board, turns, found = Board(1, 4, pinned=False), deque(schedule), []
    waiting = [deque(stores) for stores in programs]

    def store_next(row):
        if waiting[row]:
            name, index, value = waiting[row].popleft()
            board.place(SITE)[name].view(-1)[index] = value

    def between_lines(frame, event, _):
        if frame.f_code.co_filename != Board.take.__code__.co_filename:
            return None
        while event == "line" and turns and (turn := turns.popleft()) != HOST:
            store_next(turn)
        return between_lines

    def poll():
        for site in () if board.is_clean() else board.dirty_sites(0):
            found.extend(board.take(0, site))

    tracer = sys.gettrace()
    sys.settrace(between_lines)
    try:
        while turns:
            poll()
    finally:
        sys.settrace(tracer)
    for row, stores in enumerate(waiting):
        while stores:
            store_next(row)
    poll()
    return sorted(found)


@settings(max_examples=300)
@given(schedules)
def test_each_finding_is_read_whole_and_once(schedule):
    programs, expected = kernel_stores()
    assert findings_under(schedule, programs) == expected


def test_control_a_flag_that_is_set_before_the_seal_loses_a_finding():
    programs, expected = kernel_stores()
    flag_first = [[stores[-1], *stores[:-1]] for stores in programs]
    assert find(schedules, lambda each: len(findings_under(each, flag_first)) < len(expected))
