"""Text to ids and back, with Hugging Face's `tokenizers` and chat templates."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llguidance
import tokenizers

from tokensan.engine.errors import ConfigError, RequestError
from tokensan.engine.model.checkpoint import read_json

_INCOMPLETE = "\ufffd"


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:
            raise ConfigError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
        self._backend.no_padding()
        self._backend.no_truncation()
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        self._special_tokens: dict[str, Any] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = folder / "chat_template.jinja"
        self._template = (
            template.read_text("utf-8") if template.exists() else settings.get("chat_template")
        )
        own_eos = self._backend.token_to_id(self._special_tokens.get("eos_token", ""))
        self.eos_token_ids = eos_token_ids if own_eos is None else eos_token_ids | {own_eos}
        self.vocab_size = vocab_size
        # Each of a call's `n` samples has the same words.
        self.encode_bad_words = functools.lru_cache(maxsize=8)(self._encode_bad_words)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            # Unlike `encode`, the batch form lets go of the GIL.
            (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError):
            raise RequestError("the text is not valid Unicode") from None
        return list(encoding.ids)

    def _encode_bad_words(self, words: tuple[str, ...]) -> list[list[int]]:
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        encoded = (self.encode(each, add_special_tokens=False) for each in spellings)
        return [ids for ids in encoded if ids and max(ids) < self.vocab_size]

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def encode_chat(self, messages: list[dict[str, Any]]) -> list[int]:
        # Seconds to import, and only chat needs it.
        from transformers.utils.chat_template_utils import render_jinja_template

        if not isinstance(self._template, str):
            raise RequestError("this model has no chat template: use /v1/completions")
        try:
            rendered = render_jinja_template(
                conversations=[messages],
                chat_template=self._template,
                add_generation_prompt=True,
                **self._special_tokens,
            )
        except Exception as error:
            raise RequestError(f"the chat template refused the messages: {error}") from None
        return self.encode(rendered[0][0], add_special_tokens=False)

    @functools.cached_property
    def for_grammars(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(
            self._backend.to_str(),
            n_vocab=max(self.vocab_size, self._backend.get_vocab_size()),
            eos_token=sorted(self.eos_token_ids) or None,
        )


class TextStream:
    """One request's text as its tokens arrive: whole characters, and nothing of a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], skip_special: bool
    ) -> None:
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=skip_special)
        self._stops = stops
        self._held_back = max(map(len, stops), default=1) - 1
        # A token's text can depend on the one before it, as leading spaces do.
        self._context = list(prompt[-1:])
        self._undecoded: list[int] = []
        self._unsent = ""

    def add(self, token: int, *, may_stop: bool) -> str | None:
        """Returns the stop string that `token` completed, if any."""
        self._undecoded.append(token)
        piece = self._piece()
        if piece.endswith(_INCOMPLETE):
            return None
        self._context, self._undecoded = self._undecoded, []
        seen = len(self._unsent)
        self._unsent += piece
        hits = [(self._unsent.find(s, max(seen - len(s) + 1, 0)), s) for s in self._stops]
        hits = [hit for hit in hits if hit[0] >= 0]
        if not hits or not may_stop:
            return None
        start, stop = min(hits)
        self._unsent = self._unsent[:start]
        return stop

    def take(self, *, final: bool) -> str:
        if final:
            self._unsent += self._piece()
        ready = len(self._unsent) if final else max(len(self._unsent) - self._held_back, 0)
        text, self._unsent = self._unsent[:ready], self._unsent[ready:]
        return text

    def _piece(self) -> str:
        known = self._decode(self._context)
        whole = self._decode(self._context + self._undecoded)
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._undecoded)
