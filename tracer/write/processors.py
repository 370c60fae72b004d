"""The structlog processors that a record passes on its way to the trace."""

import math
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from structlog.processors import JSONRenderer, TimeStamper

from tokensan.tracer.records import IDS_FIELD, TRACEPARENT, Record, is_hop
from tokensan.tracer.text import MAX_ID_LENGTH, shortened

_STACK_DEPTH = 8
_OWN_MODULES = ("tokensan.tracer.", "tokensan.probes.", "tokensan.kernels.", "structlog.")
_WITH_IDS = {"value", "min", "max", "input_ids", "sampled_token_ids_head", *IDS_FIELD.values()}
_WITH_TEXT = {"prompt_token_ids", "constraint_values"}
_MAX_TEXT = 2048
_LIMITS = dict.fromkeys(("request_id", "engine_request_id", "request_ids"), MAX_ID_LENGTH)
_LIMITS["constraint_values"] = 1 << 16  # a replay needs a whole schema

add_time = TimeStamper("%Y-%m-%dT%H:%M:%S.%f+00:00", utc=True, key="time")
_render = JSONRenderer()


def hide_valid_ids(logger: object, method: str, record: Record) -> Record:
    """Replace valid ids by null, since they would reveal the user's text.

    A drafter's table may be smaller than the vocabulary, which then comes as `text_bound`.
    """
    bound, value = record["bound"] or 0, record["value"]
    text_bound = max(bound, record.pop("text_bound", 0))

    def shown(id_: object) -> object:
        if isinstance(id_, list | tuple):
            return [*map(shown, id_)]
        is_text = isinstance(id_, int) and 0 <= id_ < text_bound
        return None if is_text and not (id_ == value and 0 < bound <= value) else id_

    record.update({name: shown(record[name]) for name in _WITH_IDS & record.keys()})
    record.update(dict.fromkeys(_WITH_TEXT & record.keys()))
    return record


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
