"""The service that spans are said to come from."""

import functools
import os

from opentelemetry.sdk.resources import Resource

from tokensan.tracer.text import printable

DEFAULT_SERVICE = "tokensan"


@functools.lru_cache(maxsize=256)
def resource_of(run_id: str | None) -> Resource:
    """Return the resource of `OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES`."""
    detected = Resource.create()
    defaults = {}
    if str(detected.attributes.get("service.name")).startswith("unknown_service"):
        defaults["service.name"] = DEFAULT_SERVICE
    if "service.instance.id" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        # The SDK's is random, which would make each export of one trace differ from the last.
        defaults["service.instance.id"] = printable(run_id or "unknown")
    return detected.merge(Resource(defaults))
