"""Finds the first module of a forward pass whose output is not finite, though its inputs are."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokensan.probes.attaching.own_errors import dispensable
from tokensan.probes.diagnosis.weights import Fields, Weights, dtype_name, is_finite, layer_of

NOTHING: Fields = dict.fromkeys(("layer", "position", "module", "parameter", "kind", "dtype"))

# Takes any tensor of a pass. Returns one request's tokens of it, or None if it has no row a token.
SelectTokens = Callable[[Tensor], Tensor | None]


class Birth(NamedTuple):
    """Where a non-finite value first came out."""

    order: int  # in the pass, equally on all tensor-parallel ranks
    origin: Fields  # a `nan_origin`
    is_in_every_token: bool = False


class Trail:
    """Follows one request's tokens through a model, over as many steps as its prefill takes.

    Without `watching`, call `enter` and `leave` around each module.
    """

    def __init__(self, find_weight: Callable[[str, set[str]], Fields | None]) -> None:
        """`find_weight` describes a broken weight of a module, outside the given sound modules."""
        self.birth: Birth | None = None
        self.in_encoder: Birth | None = None  # it counts once the request's tokens are broken too
        self.was_broken = False  # at some module, though the birth may lie before the model
        self.calls = 0
        self._find_weight = find_weight
        self._select: SelectTokens = lambda values: None
        self._first_position = 0
        self._running: dict[str, tuple[int, bool, bool]] = {}
        self._sound: set[str] = set()
        self._broken_since: int | None = None
        self._is_final = False

    def begin_step(self, select: SelectTokens, first_position: int = 0) -> None:
        self._is_final = self.birth is not None
        self._select, self._first_position = select, first_position

    def enter(self, module: str, inputs: Any) -> None:
        self.calls += 1
        if self.birth is None:
            floats = _floats(inputs)
            # Other inputs, such as masks, hold -inf on purpose.
            is_main_sound = not floats or self._is_sound(floats[0], whole=True)
            are_sound = is_main_sound and all(map(self._is_sound, floats[1:]))
            self._running[module] = self.calls, is_main_sound, are_sound

    def leave(self, module: str, inputs: Any, outputs: Any) -> None:
        self.calls += 1
        entered = self._running.pop(module, None)
        if self._is_final or entered is None:
            return
        entered_at, is_main_sound, had_sound_inputs = entered
        if outputs is None:  # it writes into a buffer, which may have held anything
            outputs, had_sound_inputs = inputs, is_main_sound
        elif not had_sound_inputs:
            self._note_broken(entered_at)
        selected = [(each, self._select(each)) for each in _floats(outputs)]
        tokens = [(values, own) for values, own in selected if own is not None]
        if broken := next((each for each in tokens if not is_finite(each[1])), None):
            self._note_broken(self.calls)
            if self.birth is None and had_sound_inputs:
                self.birth = self._birth_in(module, *broken)
        elif tokens:
            self._sound.add(module)
            if entered_at <= (self._broken_since or 0):
                # What came up inside it did not get out, such as the -inf of a router's mask.
                self.birth, self._broken_since, self.was_broken = None, None, False

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """See what enters and leaves each module of `model`, which has to run uncompiled."""
        names = {module: name for name, module in model.named_modules()}

        # An error of ours must not end the pass: other requests are in it, and other ranks wait.
        def entering(module: nn.Module, args: Any, kwargs: Any) -> None:
            with dispensable("the search for a NaN's origin"):
                self.enter(names[module], (args, kwargs))

        def leaving(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            with dispensable("the search for a NaN's origin"):
                self.leave(names[module], (args, kwargs), output)

        with contextlib.ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for module in names:
                hooks.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leaving, with_kwargs=True))
            yield

    @contextlib.contextmanager
    def encoding(self, *, is_its_own: bool = True) -> Iterator[None]:
        """Look at whole tensors inside this block, in which an encoder of images or sound runs."""
        outside = self._select, self.birth, self._broken_since, self.was_broken
        self._select = lambda values: values[None] if is_its_own else None
        self._is_final = self.birth is not None
        try:
            yield
        finally:
            if self.birth is not None and not self._is_final:
                origin = self.birth.origin | {"layer": None, "encoder": _top_of(self.birth.origin)}
                self.in_encoder = self.in_encoder or Birth(0, origin)
            self._select, self.birth, self._broken_since, self.was_broken = outside

    def _is_sound(self, values: Tensor, *, whole: bool = False) -> bool:
        tokens = self._select(values)
        return is_finite(tokens) if tokens is not None else not whole or is_finite(values)

    def _note_broken(self, order: int) -> None:
        self.was_broken, self._broken_since = True, self._broken_since or order

    def _birth_in(self, module: str, values: Tensor, tokens: Tensor) -> Birth:
        is_whole = tokens.dim() > values.dim()  # it has no row a token, and counts as one
        tokens = tokens.float() if tokens.itemsize == 1 else tokens
        is_broken = ~tokens.isfinite().reshape(len(tokens), -1).all(1)
        first, weight = int(is_broken.int().argmax()), self._find_weight(module, self._sound)
        origin = NOTHING | {
            "layer": layer_of(module),
            "position": None if is_whole else self._first_position + first,
            "module": module,
            "kind": "weight"
            if weight
            else "overflow"
            if tokens[first].isinf().any()
            else "unknown",
            "dtype": dtype_name(tokens),
            **(weight or {}),
        }
        return Birth(self._broken_since or 0, origin, bool(is_broken.all()))


def trail_through(weights: Weights) -> Trail:
    """Return a trail for a model that is an `nn.Module`."""

    def find_weight(path: str, sound: set[str]) -> Fields | None:
        inside = weights.model.get_submodule(path).named_modules(prefix=path)
        return weights.broken_in(each for each in inside if each[0] not in sound or each[0] == path)

    return Trail(find_weight)


def find_nan_origin(model: nn.Module, run: Callable[[], object], live: Tensor) -> Fields:
    """Call `run`, a forward pass of one sequence, and return its `nan_origin`.

    `live` is false at the sequence's padding, where a NaN harms nobody.
    """

    def select(values: Tensor) -> Tensor | None:
        if values.dim() >= 3 and values.shape[:2] == (1, len(live)):
            return values[0, live.to(values.device)]
        # Masks and attention weights have four dimensions, and may hold -inf or NaN for padding.
        return values[None] if values.dim() < 4 else None

    trail = trail_through(Weights(model))
    trail.begin_step(select)
    with trail.watching(model), torch.no_grad(), torch.random.fork_rng(devices=[]):
        run()
    if trail.birth is None:
        return NOTHING | {"kind": "unknown" if trail.was_broken else "transient"}
    origin = trail.birth.origin
    return origin | {"module": origin["module"] or type(model).__name__}


def _top_of(origin: Fields) -> str:
    """Return the child of the model in which a birth lies, such as `vision_tower`."""
    return str(origin["module"]).removeprefix("model.").partition(".")[0]


def _floats(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() and value.dim() else []
    value = getattr(value, "tensors", value)  # as pipeline stages pass them on
    if isinstance(value, Mapping):
        value = [*value.values()]
    is_a_list = isinstance(value, list | tuple)
    return [each for part in value for each in _floats(part)] if is_a_list else []
