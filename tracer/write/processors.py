"""The structlog processors that a record passes on its way to the trace."""

import math
import sys
import threading
import traceback
from collections.abc import Hashable, Iterable
from types import FrameType

from cachetools import LRUCache
from structlog.processors import JSONRenderer, TimeStamper

from tokensan.tracer.records import IDS_FIELD, TRACEPARENT, Cause, Record, is_hop
from tokensan.tracer.text import MAX_ID_LENGTH, shortened
from tokensan.tracer.write.flood import incident_key, incident_memory

_STACK_DEPTH = 8
_OWN_MODULES = ("tokensan.tracer.", "tokensan.probes.", "tokensan.kernels.", "structlog.")
_SINGLE_IDS = {"value", "min", "max"}
_EARLIER_ROW = "sampled_token_ids_head"  # its bad id is an earlier hop's, and not `value`
_WINDOWS = {"input_ids", _EARLIER_ROW, *IDS_FIELD.values()}
_PLACEHOLDER = -1
_CAUSES_OF_TEXT = (Cause.CALLER_SUPPLIED, Cause.DRAFT_VOCAB_MISMATCH)
WITH_TEXT = {"prompt_token_ids", "constraint_values"}
_MAX_TEXT = 2048
_LIMITS = dict.fromkeys(("request_id", "engine_request_id", "request_ids"), MAX_ID_LENGTH)
_LIMITS["constraint_values"] = 1 << 16  # a replay needs a whole schema

add_time = TimeStamper("%Y-%m-%dT%H:%M:%S.%f+00:00", utc=True, key="time")
_render = JSONRenderer()


class TextHider:
    """Replaces by null the ids that would reveal the user's text.

    Ids past a table are text too, if the tokenizer is larger than the table. So only the first
    bad id is shown. A drafter's hop brings the size of the target's vocabulary as `text_bound`.
    """

    def __init__(self) -> None:
        self._shown: LRUCache[Hashable, list[int]] = incident_memory()
        self._lock = threading.RLock()

    def __call__(self, logger: object, method: str, record: Record) -> Record:
        bound, value = record["bound"] or 0, record["value"]
        text_bound = max(bound, record.pop("text_bound", 0))
        record.update(dict.fromkeys(WITH_TEXT & record.keys()))
        if self._is_further_text(record):
            hidden = (_SINGLE_IDS | _WINDOWS | {"bad_range"}) & record.keys()
            return record | dict.fromkeys(hidden) | {"withheld": True}

        def is_bad(id_: object) -> bool:
            is_text = isinstance(id_, int) and 0 <= id_ < text_bound
            return id_ is not None and (not is_text or (id_ == value and 0 < bound <= value))

        for name in _SINGLE_IDS & record.keys():
            record[name] = record[name] if is_bad(record[name]) else None
        for name in _WINDOWS & record.keys():
            row = record[name] if isinstance(record[name], list | tuple) else None
            first = next(filter(is_bad, row or ()), None) if name == _EARLIER_ROW else value
            record[name] = row and _only(first if is_bad(first) else None, row)
        if record.get("bad_range") and not all(map(is_bad, record["bad_range"])):
            low, high = record["bad_range"]
            record["bad_range"] = [min(low, bound), max(high, text_bound - 1)]
        return record

    def _is_further_text(self, record: Record) -> bool:
        """Return whether a request that went on has brought one more id that may be its text."""
        value, bound, key = record["value"], record["bound"], incident_key(record)
        if None in (value, bound, key) or value < bound:
            return False
        with self._lock:
            shown = self._shown.setdefault(key, [])
            # An id that the engine made may turn into another on its way.
            if value not in shown and len(shown) < (1 if record["cause"] in _CAUSES_OF_TEXT else 2):
                shown.append(value)
            return value not in shown


def _only(id_: object, row: Iterable[object]) -> list[object]:
    """Return `row` with its placeholders, the first place of `id_`, and null elsewhere."""
    shown: list[object] = []
    for each in row:
        is_shown = each == _PLACEHOLDER or (each == id_ and each not in shown)
        shown.append(each if is_shown else None)
    return shown


def keep_valid_ids(logger: object, method: str, record: Record) -> Record:
    record.pop("text_bound", None)
    return record


def bound_strings(logger: object, method: str, record: Record) -> Record:
    """Shorten every long string, since clients choose many, and drop an invalid `traceparent`."""
    if (
        not TRACEPARENT.fullmatch(str(record.get("traceparent")).strip())
        and "traceparent" in record
    ):
        record["traceparent"] = None
    return {name: _bounded(value, _LIMITS.get(name, _MAX_TEXT)) for name, value in record.items()}


def _bounded(value: object, limit: int) -> object:
    if isinstance(value, dict):
        return {shortened(key, limit): _bounded(item, limit) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_bounded(item, limit) for item in value]
    return shortened(value, limit) if isinstance(value, str) else value


def add_stack(logger: object, method: str, record: Record) -> Record:
    if record["stack"] is None and is_hop(record):
        record["stack"] = stack_lines(reversed(list(traceback.walk_stack(sys._getframe()))))
    return record


def stack_lines(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    """Return the innermost frames that are not the guard's, as "file:line in function"."""
    return [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in frames
        if not frame.f_globals.get("__name__", "").startswith(_OWN_MODULES)
    ][-_STACK_DEPTH:]


def json_line(record: Record) -> str:
    return f"{_render(None, '', {name: _plain(value) for name, value in record.items()})!s}\n"


def _plain(value: object) -> object:
    """Return `value` in the types of strict JSON, which has no NaN."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
