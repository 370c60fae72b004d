"""Explains an index error on the CPU once it is clear that the program does not catch it.

Until then nothing of ours runs, so a clean program, and an error that it expects, cost nothing.
"""

import contextlib
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tokensan.probes.attaching.patching import Call, Probe
from tokensan.probes.errors import DeliberateStop, dispensable
from tokensan.probes.guard.crashes import SEEN, record_program_crash
from tokensan.probes.guard.sites import Index
from tokensan.probes.programs import stack
from tokensan.probes.programs.consumers import Use
from tokensan.probes.programs.failing_call import culprit_at
from tokensan.probes.programs.recording import record_row, record_use
from tokensan.probes.pytorch.calls import calls

# How PyTorch's CPU kernels refuse an index or a row of probabilities.
_REFUSAL = re.compile(
    r"out of bounds|out of DATA bounds|index out of range in self|out of range: tried to access"
    r"|Class values must|probability tensor contains|invalid multinomial|Expected idx >= 0"
    r"|but found idx|of input takes value|INDICES element is out|Expected i < index_size"
)
_WITH_NUMBERS = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")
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
    if vars(error).get(SEEN):
        return
    vars(error)[SEEN] = True
    with dispensable("the explanation of an error"):
        if isinstance(error, DeliberateStop):
            if outer is not error and (report := getattr(error, "report", None)):
                outer.args = (f"{outer}\n\n{report}",)
        elif _record(error):
            calls().add_report(outer)


def _record(error: Exception) -> bool:
    assert error.__traceback__ is not None
    frames, message = stack.stack_of(error.__traceback__), str(error)
    if (decoded := _bad_decode(frames)) is not None:
        use, flat, own = decoded
        return record_use(use, flat, frames, error, **own) is not None
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    if stack.module_name(innermost) == "tokensan.probes.pytorch.embedding":
        return False  # recorded already, under the policy `trace`
    culprit = culprit_at(*frames[0]) if _REFUSAL.search(message) else None
    if culprit is not None and culprit.row is not None:
        record_row(*culprit.row, frames, error)
    elif culprit is not None and culprit.use is not None:
        record_use(culprit.use, culprit.flat, frames, error)
    elif match := _WITH_NUMBERS.search(message):
        use = Use("tensor indexing", "index", torch.tensor(int(match[1])), int(match[2]))
        unseen = dict.fromkeys(("position", "shape", "dtype"))
        record_use(use, 0, frames, error, **unseen, function=None)
    else:
        record_program_crash(error, stack.caller(frames))
        return False
    return True


def _bad_decode(frames: stack.Stack) -> tuple[Use, int, dict[str, Any]] | None:
    """Return the bad id that a transformers tokenizer was asked to decode, if that is the error."""
    inside = [*itertools.takewhile(lambda each: stack.is_library(each[0]), frames)]
    for frame, _ in reversed(inside):
        code, tokenizer = frame.f_code, frame.f_locals.get("self")
        if code.co_name not in _DECODERS or not hasattr(tokenizer, "added_tokens_decoder"):
            continue
        given = frame.f_locals.get(code.co_varnames[1])
        rows = given.tolist() if hasattr(given, "tolist") else given  # type: ignore[union-attr]
        rows = [torch.as_tensor(row) for row in rows] if isinstance(rows, list | tuple) else []
        is_batch = bool(rows) and rows[0].dim() > 0
        ids = pad_sequence(rows, batch_first=True) if is_batch else torch.tensor(rows or given)
        use = Use("decode", code.co_varnames[1], ids, len(tokenizer), index=Index.TOKEN)  # type: ignore[arg-type]
        if (flat := use.first_bad()) is not None:
            return use, flat, {"supplied_as": use.argument}
    return None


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
