"""Records why an engine died, if an id or an index had to do with it."""

import os
import re
import traceback
from collections.abc import Iterable
from typing import Any

from tokensan.probes.attaching.own_errors import DeliberateStop
from tokensan.tracer.records import Action, Cause, Event, Severity
from tokensan.tracer.write.processors import stack_lines
from tokensan.tracer.write.writer import emit

# An unrepaired id is blamed for a crash this many steps later at most.
_CRASH_STEPS = 4
_MAX_REQUESTS = 1024
SEEN = "_tokensan_seen"  # marks an error that needs no further record
# How PyTorch, NumPy, Triton and CUDA word a bad index. Only the match is recorded: the rest of an
# error's text may hold a prompt.
_BAD_INDEX = re.compile(
    r"device-side assert|illegal memory access|illegal address|out of bounds|index out of range"
    r"|indices should be in range|out of DATA bounds",
    re.IGNORECASE,
)
_RAISED_ON_NAN = "NaNs detected in logits"  # under VLLM_RAISE_ON_LOGIT_NANS
_IN_PYTORCHS_WORDS = re.compile(
    r"device-side assert|illegal memory access|index out of range in self|index out of bounds"
    r"|Class values must|probability tensor contains"
)


class CrashLog:
    def __init__(self) -> None:
        self.last_unrepaired: int | None = None  # the step of the latest id that was let through
        self._last_crash: int | None = None

    def record(self, error: BaseException, step: int, request_ids: Iterable[str] = ()) -> None:
        """Record that an engine died in `step`, with `request_ids` in flight and none to blame."""
        vars(error)[SEEN] = True
        if isinstance(error, DeliberateStop) or _is_recent(self._last_crash, step):
            return  # the steps that were queued behind a crash fail too
        kind, wording = type(error).__name__, _BAD_INDEX.search(str(error))
        if _RAISED_ON_NAN in str(error):
            reason = "nan"
        elif _is_recent(self.last_unrepaired, step):
            reason = "invalid_id"
        elif wording or isinstance(error, IndexError):
            reason = "index_error"
            _emit_crash(
                error,
                wording,
                step=step or None,
                call_id=f"crash-{step}",  # the same on every rank
                request_ids=list(dict.fromkeys(request_ids))[:_MAX_REQUESTS],
            )
        else:
            return
        self._last_crash = step
        emit(Event.ENGINE_STOPPED, reason=reason, error=kind)


def record_program_crash(error: BaseException, caller: str | None) -> None:
    """Record the end of a plain program, if PyTorch or the GPU blames an index we did not find."""
    if wording := _IN_PYTORCHS_WORDS.search(str(error)):
        _emit_crash(error, wording, call_id=f"crash-{os.getpid()}", caller=caller, in_program=True)


def _emit_crash(error: BaseException, wording: re.Match[str] | None, **fields: Any) -> None:
    emit(
        Event.CRASH,
        Severity.FAULT,
        cause=Cause.UNKNOWN,
        action=Action.OBSERVED,
        error=type(error).__name__,
        wording=wording and wording[0].lower(),
        stack=stack_lines(traceback.walk_tb(error.__traceback__)),
        **fields,
    )


def _is_recent(earlier: int | None, step: int) -> bool:
    return earlier is not None and abs(step - earlier) <= _CRASH_STEPS
