"""Says what is lost under vLLM's Rust front end, which no probe can reach."""

from tokensan.probes import Call, Probe
from tokensan.probes.attaching.patching import Coverage, announce

_LIMITS = (
    "under vLLM's Rust front end, only a request that its own parameters fail is told why; "
    "another gets a bare 500, and /health stays 200 on a server that is broken for everyone"
)


def _say_limits(call: Call) -> None:
    announce("vLLM's Rust front end", Coverage([], {}, can_repair=True), [_LIMITS])


PROBES = [
    Probe(
        "Rust front end",
        "vllm.v1.utils",
        "RustFrontendProcessManager.__init__",
        before=_say_limits,
        if_present=True,
    )
]
