"""Has a rank's weights checked after each change, and fails requests that could get only junk."""

from collections.abc import Callable, Iterable
from typing import Any

from tokensan.probes import Site, Step, dispensable
from tokensan.probes.diagnosis.weight_check import NON_FINITE, WeightCheck, record_weight
from tokensan.probes.diagnosis.weights import layer_of

_WHAT = "the check of the weights"

_reported_adapters: set[tuple[str, str]] = set()  # an engine loads one again after evicting it


class WeightChanges:
    def __init__(self, site: Site, new_check: Callable[[], WeightCheck]) -> None:
        self.are_in_doubt = False  # so that the next step has to look
        self.is_refilling = False  # since they were discarded, which may take several calls to undo
        self._site, self._new_check = site, new_check
        self._check: WeightCheck | None = None
        self._unchecked: str | None = None  # the change since the last check
        self._changes = 0

    def note(self, change: str, *, is_whole: bool = True) -> None:
        """Check now or, if further calls may yet complete the change, before the next step."""
        self._changes += 1
        self._unchecked, self.are_in_doubt = change, True
        if is_whole and not self.is_refilling:
            with dispensable(_WHAT):
                self._check_now(change)

    def before_step(self, step: Step, request_ids: Iterable[str]) -> None:
        """Fail these requests if the weights can only give junk, which no NaN would show."""
        with dispensable(_WHAT):
            if self._unchecked is not None:
                self._check_now(self._unchecked)
            elif self._check and not self._check.is_still_fatal():
                self._changes += 1
                self._check_now("reload")
            if weight := self._check and self._check.fatal:
                for request_id in request_ids:
                    step.condemn(self._site, request_id, weight=weight)

    def _check_now(self, change: str) -> None:
        self._unchecked, self.is_refilling, self.are_in_doubt = None, False, False
        self._check = self._check or self._new_check()
        self._check.check(change, self._changes)
        self.are_in_doubt = self._check.fatal is not None


def needed_modules(model: Any, config: Any, *, head: bool, embedding: bool) -> list[str]:
    """Return the paths of the head and the input embedding, where they are used."""
    # A model with tied weights may keep a head that it never loads or uses.
    head = head and not getattr(config.hf_text_config, "tie_word_embeddings", False)
    paths = (path for path, _ in model.named_modules())
    own = {each.removesuffix(".base_layer").rpartition(".")[2]: each for each in paths}
    return [own[each] for each in ["lm_head"] * head + ["embed_tokens"] * embedding if each in own]


def note_adapter(name: str, path: str, number: object, broken: list[str]) -> None:
    """Report a LoRA adapter that was loaded with these matrices not finite, once."""
    if not broken:
        _reported_adapters.discard((name, path))
    elif (name, path) not in _reported_adapters:
        _reported_adapters.add((name, path))
        place = {"parameter": broken[0], "layer": layer_of(broken[0]), "adapter": name}
        found = place | {"defect": NON_FINITE, "count": len(broken), "after": "adapter_load"}
        record_weight(found, f"adapter-{number}")
