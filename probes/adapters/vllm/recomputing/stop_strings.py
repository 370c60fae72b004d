"""Ends a request at its stop string in the scheduler, so that its reply can wait for an audit.

vLLM finds stop strings in the front end, which answers at once and only then tells the scheduler.
"""

import importlib
import weakref
from typing import Any


class StopStrings:
    def __init__(self, scheduler: Any) -> None:
        self._tokenizer = getattr(scheduler.structured_output_manager, "tokenizer", None)
        self._readers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def end(self, request: Any) -> bool:
        """End a request if its new tokens complete a stop string, and return whether they do."""
        if request.resumable or not (request.sampling_params and request.sampling_params.stop):
            return False
        if (reader := self._readers.get(request)) is None:
            # An engine's own process has no other use for this module.
            kind = importlib.import_module("vllm.v1.engine.detokenizer").IncrementalDetokenizer
            reader = self._readers[request] = kind.from_new_request(self._tokenizer, request)
        unread = request.output_token_ids[len(reader.output_token_ids) :]
        if not reader.update(unread, False):
            return False
        # The front end finds the string too, and corrects this. Told of a stop, it would not
        # decode the last token.
        request.status = type(request.status).FINISHED_LENGTH_CAPPED
        return True
