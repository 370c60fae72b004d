"""Where the standard `OTEL_*` variables say that spans go. Imports nothing of OpenTelemetry."""

import importlib.util
import re
from collections.abc import Mapping
from typing import NamedTuple

from tokensan.tracer.text import printable

_EXPORTERS = ("otlp", "zipkin", "console", "none")
_FEWEST_MILLISECONDS = 100
_PROTOCOLS = ("grpc", "http/protobuf")
_LOOKS_LIKE_HTTP = re.compile(r"(:4318|/v1/traces)/?$")
_SECRETS_IN_A_URL = re.compile(r"(?<=//)[^/\s]*@|^[^/\s]*@|\?\S*")


class ExportError(Exception):
    """Spans cannot be sent. The message says why, and is safe to print."""

    lost: int | None = None  # if the collector took some of the batch


class Destination(NamedTuple):
    kind: str  # "grpc", "http/protobuf", "zipkin" or "console"
    endpoint: str  # for messages only: the exporters read the variables themselves

    def __str__(self) -> str:
        if self.kind == "console":
            return "the console"
        place = without_secrets(self.endpoint) or "the default collector on localhost"
        return f"{place} ({self.kind})"


def destinations(environ: Mapping[str, str]) -> list[Destination]:
    """Return where spans go: nowhere unless asked, though the SDK would try localhost."""
    if _value(environ, "OTEL_SDK_DISABLED").lower() == "true":
        return []
    endpoint = otlp_value(environ, "ENDPOINT")
    chosen = _value(environ, "OTEL_TRACES_EXPORTER").lower() or ("otlp" if endpoint else "none")
    names = dict.fromkeys(filter(None, map(str.strip, chosen.split(","))))
    for name in names:
        _check("OTEL_TRACES_EXPORTER", name, _EXPORTERS)
    if "none" in names:
        return []
    found = []
    if "otlp" in names:
        found.append(Destination(_protocol(environ, endpoint), endpoint))
    if "zipkin" in names:
        _require_zipkin()
        found.append(Destination("zipkin", _value(environ, "OTEL_EXPORTER_ZIPKIN_ENDPOINT")))
    if "console" in names:
        found.append(Destination("console", ""))
    return found


def without_secrets(text: str) -> str:
    """Return `text` without the passwords and query strings of its URLs."""
    return printable(_SECRETS_IN_A_URL.sub("", text), 400)


def _protocol(environ: Mapping[str, str], endpoint: str) -> str:
    guess = "http/protobuf" if _LOOKS_LIKE_HTTP.search(endpoint) else "grpc"
    protocol = otlp_value(environ, "PROTOCOL").lower() or guess
    _check("the OTLP protocol (OTEL_EXPORTER_OTLP_PROTOCOL)", protocol, _PROTOCOLS)
    return protocol


def _require_zipkin() -> None:
    if importlib.util.find_spec("opentelemetry.exporter.zipkin") is None:
        raise ExportError(
            "OTEL_TRACES_EXPORTER=zipkin needs a package: "
            "pip install opentelemetry-exporter-zipkin-json"
        )


def _check(setting: str, value: str, valid: tuple[str, ...]) -> None:
    if value not in valid:
        raise ExportError(f"{setting} is {value!r}; expected one of {', '.join(valid)}")


def otlp_value(environ: Mapping[str, str], name: str) -> str:
    """Return an OTLP variable. The one for traces wins over the one for all signals."""
    for_traces = _value(environ, f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or _value(environ, f"OTEL_EXPORTER_OTLP_{name}")


def otlp_timeout(environ: Mapping[str, str]) -> float | None:
    """Return the timeout in seconds. OTLP gives it in milliseconds, and Python's SDK in seconds."""
    if not (text := otlp_value(environ, "TIMEOUT")):
        return None
    return float(text) / 1000 if float(text) >= _FEWEST_MILLISECONDS else float(text)


def _value(environ: Mapping[str, str], variable: str) -> str:
    return environ.get(variable, "").strip()
