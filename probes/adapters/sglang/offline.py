"""Has the offline `Engine` return a failed request, and not raise, which would lose its batch."""

import weakref
from typing import Any

from tokensan.probes import STOP_REASON_PREFIX, Call, Probe

_managers: weakref.WeakSet[Any] = weakref.WeakSet()  # those that serve an `Engine`


def _note_manager(call: Call) -> None:
    _managers.add(call["self"].tokenizer_manager)


def _return_failure(call: Call) -> None:
    message = str(call["out"]["meta_info"]["finish_reason"].get("message"))
    if call["self"] in _managers and message.startswith(STOP_REASON_PREFIX):
        call["is_stream"] = True  # a stream gets its abort as an output


_ENGINE = "sglang.srt.entrypoints.engine"

# fmt: off
PROBES = [
    *(Probe("offline calls", _ENGINE, f"Engine.{name}", before=_note_manager, optional=True)
      for name in ("generate", "async_generate")),
    Probe("offline failures", "sglang.srt.managers.tokenizer_manager",
          "TokenizerManager._handle_abort_finish_reason", ("out", "is_stream"),
          before=_return_failure, optional=True),
]
# fmt: on
