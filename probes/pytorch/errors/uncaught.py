"""Explains an index error on the CPU once it is clear that the program does not catch it.

Until then nothing of ours runs, so a clean program, and an error that it expects, cost nothing.
"""

import contextlib
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tokensan.probes.attaching.own_errors import DeliberateStop, dispensable
from tokensan.probes.attaching.patching import Call, Probe
from tokensan.probes.guard.crashes import SEEN, record_program_crash
from tokensan.probes.guard.sites import Index
from tokensan.probes.pytorch.checks.calls import REFUSAL, calls
from tokensan.probes.pytorch.checks.faults import NOTE_PREFIX, Fault, add_report
from tokensan.probes.pytorch.context import lengths, ranks, reading, stack, vocabularies
from tokensan.probes.pytorch.context.consumers import Use
from tokensan.probes.pytorch.errors.expressions import plain
from tokensan.probes.pytorch.errors.failing_call import culprit_at
from tokensan.probes.pytorch.errors.recording import record_culprit, record_overflow, record_use
from tokensan.tracer.policies import Policy

_WITH_NUMBERS = re.compile(
    r"(?:index |id=)(-?\d+) (?:is out of bounds for dimension \d+ with size |axis_dim=)(\d+)"
)
_DECODERS = ("_decode", "decode", "batch_decode", "convert_ids_to_tokens")


def explain(error: BaseException | None) -> None:
    """Record `error` as an incident if an index caused it, and put the report on it."""
    outer = error
    while (
        error is not None and error.__cause__ is not None and not isinstance(error, DeliberateStop)
    ):
        error = error.__cause__
    if outer is None or not isinstance(error, Exception) or error.__traceback__ is None:
        return
    if vars(error).get(SEEN) and not isinstance(error, DeliberateStop):
        return
    vars(error)[SEEN] = True
    with dispensable("the explanation of an error"), torch._C.DisableTorchFunction():
        if isinstance(error, DeliberateStop):
            if "report" not in vars(outer):
                add_report(outer, vars(error).get("report"))
        elif not _is_retold(error) and (fault := _record(error)) is not None:
            fault.explain(outer)


def _is_retold(error: Exception) -> bool:
    """Return whether `error` quotes one that is recorded, as a `DataLoader` does a worker's."""
    return f"\n{NOTE_PREFIX}" in reading.text_of(error)


def _record(error: Exception) -> Fault | None:
    assert error.__traceback__ is not None
    frames, message = stack.stack_of(error.__traceback__), reading.text_of(error)
    raised = {"error": type(error).__name__}
    if (decoded := _bad_decode(frames)) is not None:
        use, flat = decoded
        return record_use(use, flat, frames, Policy.ASSERT, **raised, supplied_as=use.argument)
    culprit = culprit_at(*frames[0]) if REFUSAL.search(message) else None
    if culprit is not None and culprit.use is not None:
        return record_culprit(culprit, frames, Policy.ASSERT, **raised)
    if (fault := calls().fault_behind(error)) is not None:
        return fault
    if culprit is not None:
        return record_culprit(culprit, frames, Policy.ASSERT, **raised)
    if (overflow := lengths.overflow_of_shapes(message, frames)) is not None:
        return record_overflow(overflow, frames, **raised)
    if match := _WITH_NUMBERS.search(message):
        use = Use("tensor indexing", "index", torch.tensor(int(match[1])), int(match[2]))
        unseen = dict.fromkeys(("position", "shape", "dtype", "function"))
        return record_use(use, 0, frames, Policy.ASSERT, **raised, **unseen)
    is_reworded = error.__context__ is not None and vars(error.__context__).get(SEEN)
    if type(error).__str__ is BaseException.__str__ and message and not is_reworded:
        ranks.note_rank()
        record_program_crash(error, stack.caller(frames))
    return None


def _bad_decode(frames: stack.Stack) -> tuple[Use, int] | None:
    """Return the bad id that a transformers tokenizer was asked to decode, if that is the error."""
    inside = [*itertools.takewhile(lambda each: stack.is_library(each[0]), frames)]
    for frame, _ in reversed(inside):
        code, owner = frame.f_code, frame.f_locals.get("self")
        if code.co_name not in _DECODERS or not vocabularies.is_tokenizer(owner):
            continue
        tokenizer, argument = vocabularies.read_tokenizer(owner), code.co_varnames[1]
        if tokenizer is None or (ids := _as_tensor(frame.f_locals.get(argument))) is None:
            continue
        use = Use("decode", argument, ids, tokenizer.size, index=Index.TOKEN)
        if (flat := use.first_bad()) is not None:
            return use, flat
    return None


def _as_tensor(ids: object) -> torch.Tensor | None:
    """Return an id, a sequence of them or a ragged batch as one tensor, if it is plain data."""
    try:
        ids = plain(ids)
    except reading.Unreadable:
        return None
    rows = [torch.as_tensor(row) for row in reading.elements(ids) or ()]
    is_batch = bool(rows) and rows[0].dim() > 0
    return pad_sequence(rows, batch_first=True) if is_batch else torch.tensor(rows or ids)


@contextlib.contextmanager
def hooks_installed() -> Iterator[None]:
    """Explain the errors that end the program or one of its threads, until this is left."""
    earlier = sys.excepthook, threading.excepthook
    is_on = True

    def on_program_error(kind: Any, error: BaseException, trace: Any) -> None:
        explain(error if is_on else None)
        earlier[0](kind, error, trace)

    def on_thread_error(arguments: threading.ExceptHookArgs) -> None:
        explain(arguments.exc_value if is_on else None)
        earlier[1](arguments)

    sys.excepthook, threading.excepthook = on_program_error, on_thread_error
    yield
    is_on = False
    if (sys.excepthook, threading.excepthook) == (on_program_error, on_thread_error):
        sys.excepthook, threading.excepthook = earlier


def _explain_result(call: Call) -> None:
    explain(call.result)


def _explain_in_spawned(call: Call) -> None:
    function: Callable[..., Any] = call["fn"]

    def run(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            explain(error)
            raise

    call["fn"] = run


def _explain_in_notebook(call: Call) -> None:
    explain((call["exc_tuple"] or sys.exc_info())[1])


def _explain_in_pytest(call: Call) -> None:
    if call["call"].excinfo is not None and not call["item"].get_closest_marker("xfail"):
        explain(call["call"].excinfo.value)


# These catch an error only to show it, so Python's own hooks never see it.
PROBES = [
    Probe(name, module, path, arguments, optional=True, **hook)  # type: ignore[arg-type]
    for name, module, path, arguments, hook in (
        (
            "processes",
            "multiprocessing.process",
            "BaseProcess.run",
            (),
            {"failed": _explain_result},
        ),
        ("spawn", "torch.multiprocessing.spawn", "_wrap", ("fn",), {"before": _explain_in_spawned}),
        (
            "notebooks",
            "IPython.core.interactiveshell",
            "InteractiveShell.showtraceback",
            ("exc_tuple",),
            {"before": _explain_in_notebook},
        ),
        (
            "pytest",
            "_pytest.reports",
            "TestReport.from_item_and_call",
            ("item", "call"),
            {"before": _explain_in_pytest},
        ),
    )
]
