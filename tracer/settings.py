"""The settings, declared once: each is a `TOKENSAN_*` variable and a flag of `tokensan run`."""

import contextlib
import functools
import math
import os
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokensan.tracer.policies import Policy

DEFAULT_TRACE_ROOT = Path("tokensan-traces")


class SettingsError(ValueError):
    """A setting has a value that it cannot take."""


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


@dataclass(frozen=True)
class Settings:
    policy: Policy = Policy.DROP  # at start; `switch.current_policy()` is the one in force
    trace_dir: Path = DEFAULT_TRACE_ROOT
    trace_max_mb: float = 64
    record_ids: bool = False
    logits: bool = True
    strict: bool = False
    backend: Literal["auto", "torch", "triton"] = "auto"
    breaker: int = 0
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    run_id: str = field(default_factory=new_run_id)
    policy_file: Path | None = None
    check_indices: bool = False
    nan_origin: bool = True
    recover: bool = True
    audit: float = 0

    def variables(self) -> dict[str, str]:
        """Return the environment from which another process reads these same settings."""
        values = {option.variable: getattr(self, option.name) for option in OPTIONS}
        return {
            variable: str(int(value) if isinstance(value, bool) else value)
            for variable, value in values.items()
            if value is not None
        }


@dataclass(frozen=True)
class Kind:
    """A type of value. `parse` raises KeyError or ValueError for anything but `expected`."""

    metavar: str
    expected: str
    parse: Callable[[str], Any]


@dataclass(frozen=True)
class Option:
    name: str  # of the field in `Settings`
    kind: Kind
    help: str

    @property
    def variable(self) -> str:
        return f"TOKENSAN_{self.name.upper()}"

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    def parse(self, text: str, source: str) -> Any:
        try:
            return self.kind.parse(text)
        except (KeyError, ValueError):
            raise SettingsError(f"{source} is {text!r}; expected {self.kind.expected}") from None


def _one_of(values: Mapping[str, object]) -> Kind:
    return Kind(
        f"[{'|'.join(values)}]",
        f"one of {', '.join(values)}",
        lambda text: values[text.strip().lower()],
    )


def _number(
    metavar: str, expected: str, convert: Callable[[str], float], low: float, high: float
) -> Kind:
    def parse(text: str) -> float:
        if not low <= (number := convert(text)) < high:
            raise ValueError(text)
        return number

    return Kind(metavar, expected, parse)


def _word(metavar: str, expected: str, pattern: str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text.strip(), re.ASCII):
            raise ValueError(text)
        return text.strip()

    return Kind(metavar, expected, parse)


def _folder(text: str) -> Path:
    if not text.strip():
        raise ValueError(text)
    # Absolute, because a server's processes need not share a working directory.
    try:
        return Path(os.path.abspath(os.path.expanduser(text)))
    except FileNotFoundError:  # that directory is gone
        return Path(os.path.abspath(os.path.join(os.devnull, text)))


POLICY = _one_of({policy.value: policy for policy in Policy})
ON_OFF = _one_of(
    dict.fromkeys(("1", "true", "yes", "on"), True)
    | dict.fromkeys(("0", "false", "no", "off"), False)
)

OPTIONS = (
    Option("policy", POLICY, "What happens to a bad id. Default: drop."),
    Option(
        "policy_file",
        Kind("FILE", "the path of a file", _folder),
        "Follow the policy that this file names, such as a mounted ConfigMap.",
    ),
    Option(
        "trace_dir",
        Kind("DIR", "the path of a folder", _folder),
        f"Where the trace goes. Default: a new folder under ./{DEFAULT_TRACE_ROOT}.",
    ),
    Option(
        "trace_max_mb",
        _number("MB", "a number of megabytes, 0.1 or more", float, 0.1, math.inf),
        "Cap on the trace's size; the oldest records make room. Default: 64.",
    ),
    Option("record_ids", ON_OFF, "Also record valid ids and prompts, which are users' text."),
    Option("logits", ON_OFF, "Check logits rows as well as ids. Default: on."),
    Option("nan_origin", ON_OFF, "Look for the layer in which a NaN was born. Default: on."),
    Option("recover", ON_OFF, "Compute a request that met a NaN once more. Default: on."),
    Option(
        "audit",
        _number("SHARE", "a share from 0 to 1", float, 0, math.nextafter(1, 2)),
        "Compute this share of requests again, and compare their KV cache. Default: 0.",
    ),
    Option("check_indices", ON_OFF, "On a GPU, check every gather, scatter and index. It is slow."),
    Option("strict", ON_OFF, "Stop the command if a probe is missing or fails."),
    Option(
        "backend",
        _one_of({name: name for name in ("auto", "torch", "triton")}),
        "The guard's kernels; triton is interpreted where there is no GPU. Default: auto.",
    ),
    Option(
        "breaker",
        _number("N", "a number of prompts, or 0 for off", int, 0, math.inf),
        "Stop the engine once N prompts in a row have had NaN logits. Try 8. Default: 0, off.",
    ),
    Option(
        "metrics_port",
        _number("PORT", "a port from 1 to 65535", int, 1, 65536),
        "Serve Prometheus metrics on this port. Default: none.",
    ),
    Option(
        "metrics_host",
        _word("HOST", "a host name or an IP address", r"[\w.:%-]+"),
        "The address that metrics are served on. Default: 127.0.0.1.",
    ),
    Option(
        "run_id",
        _word("ID", "up to 64 letters, digits, dots, dashes and underscores", r"\w[\w.-]{0,63}"),
        "Give the hosts of one server the same id to join their records. Default: a new one.",
    ),
)


def read_settings(environ: Mapping[str, str], flags: Mapping[str, str] | None = None) -> Settings:
    """Read the settings. Flags win over variables, and an empty variable counts as unset."""
    values: dict[str, Any] = {}
    for option in OPTIONS:
        if flags and option.name in flags:
            values[option.name] = option.parse(flags[option.name], option.flag)
        elif environ.get(option.variable, "").strip():
            values[option.name] = option.parse(environ[option.variable], option.variable)
    run_id = values.setdefault("run_id", new_run_id())
    if "trace_dir" not in values:
        values["trace_dir"] = _folder(str(DEFAULT_TRACE_ROOT / run_id))
    with contextlib.suppress(KeyError, OSError, ValueError):  # the first look at the file warns
        values["policy"] = read_policy_file(values["policy_file"])
    return Settings(**values)


def read_policy_file(path: Path) -> Policy:
    """Return the policy that a file names. Raises OSError or ValueError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        text = (file.read(64) or b"").decode("utf-8-sig")
    return Policy(text.strip().strip("\"'").lower())


@functools.cache
def settings() -> Settings:
    """Return this process's settings. Raises `SettingsError`."""
    return read_settings(os.environ)
