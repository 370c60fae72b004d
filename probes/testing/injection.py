"""Plants a bad id or a broken logits row at a site, to test an engine, a kernel or an adapter."""

import contextlib
from collections.abc import Iterator

from tokensan.probes.guard.workers.planting import Injection, pending

_ROWS = ("nan", "inf", "-inf")


@contextlib.contextmanager
def inject(
    site: str, value: int | str, *, request: str | None = None, step: int | None = None
) -> Iterator[Injection]:
    """Plant `value` once, just before the check at `site`: an id, or "nan", "inf" or "-inf".

    It goes to `request`, or else the first row, in step number `step`, or else at the first
    chance. Leaving the block with nothing planted is an `AssertionError`.
    """
    if isinstance(value, float):
        value = str(value)
    if not isinstance(value, int) and value not in _ROWS:
        raise ValueError(f"value must be an id or one of {', '.join(_ROWS)}, not {value!r}")
    injection = Injection(site, value, request, step)
    pending.append(injection)
    try:
        yield injection
    finally:
        if not injection.planted:
            pending.remove(injection)
    if not injection.planted:
        raise AssertionError(f"no check matched, so nothing was planted: {injection}")
