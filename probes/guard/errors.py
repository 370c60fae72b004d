"""The error that a bad id raises where the user has asked for one."""

from tokensan.probes.attaching.own_errors import DeliberateStop
from tokensan.probes.guard.verdict import Verdict


class InvalidTokenError(DeliberateStop, IndexError):
    """A bad id under the policy `assert`, at a check with no request to fail, or under `activate`.

    It is an `IndexError`, as what PyTorch raises for the same id on a CPU is.
    """

    report: str | None = None  # under `activate`, the report that ends its message

    def __init__(
        self,
        message: str,
        *,
        value: int | None = None,
        bound: int | None = None,
        request_id: str | None = None,
        site: str | None = None,
        origin: str | None = None,
    ) -> None:
        super().__init__(message)
        self.value = value
        self.bound = bound
        self.request_id = request_id
        self.site = site
        self.origin = origin


class RuntimeInvalidTokenError(InvalidTokenError, RuntimeError):
    """The same, where PyTorch's error is or may be a `RuntimeError`, so that its handlers run."""


def error_for(verdict: Verdict) -> InvalidTokenError:
    return InvalidTokenError(
        verdict.describe(),
        value=verdict.value,
        bound=verdict.bound,
        request_id=verdict.client_id,
        site=verdict.label.site,
        origin=verdict.label.origin,
    )
