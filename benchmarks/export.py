"""How soon spans arrive, what a bad collector adds to the exit, and what many spans take.

python -m benchmarks.export [--records 57000]
"""

import argparse
import statistics
import tempfile
import time

from benchmarks.reader import BASELINE, measure, write_trace
from tests.exporters.collectors import PROTOCOLS, Collector
from tests.exporters.traces import SERVER, ask
from tests.support.wrapped import python, running, wait_until, wrapped

FAULTS = 5
FAULTY = python("""
    import sys
    from tokensan.tracer.write.writer import emit
    emit("probes_attached", adapter="toy", attached=["sampler"])
    for name in map(str.strip, sys.stdin):
        emit("sampler_output", "fault", request_id=name, value=9, bound=9)
        if sys.argv[1:] == ["its outcome"]:
            emit("request_outcome", "fault", request_id=name, outcome="request_failed")
        print("served", name, flush=True)
""")


def delays(protocol: str, program: list[str], folder: str) -> list[float]:
    """From the time in the first hop's record until the collector has the incident."""
    found = []
    with (
        Collector(protocol) as collector,
        running(wrapped(program), folder, **collector.variables) as server,
    ):
        wait_until(lambda: collector.spans)  # the start-up span: a real server takes longer to load
        for number in range(FAULTS):
            ask(server, str(number))
            wait_until(lambda: len(collector.named("incident")) > len(found))
            found.append(time.time() - collector.named("incident")[-1].start / 1e9)
    return found


def exit_seconds(folder: str, variables: dict[str, str]) -> float:
    with running(wrapped(SERVER), folder, **variables) as server:
        ask(server, "0")
        started = time.perf_counter()
        server.communicate()
        return time.perf_counter() - started


def live(folder: str) -> None:
    unexported = exit_seconds(folder, {})
    for protocol in PROTOCOLS:
        for closing in ("its outcome", "a quiet second"):
            found = delays(protocol, [*FAULTY, closing], folder)
            figures = f"median {statistics.median(found):.2f} s, longest {max(found):.2f} s"
            print(f"{protocol}: an incident closed by {closing} arrives in: {figures}")
        for manner in ("down", "slow", "refusing"):
            with Collector(protocol, manner) as collector:
                added = exit_seconds(folder, collector.variables) - unexported
            print(f"{protocol}: a collector that is {manner} adds {added:.2f} s to the exit")


class Sink(Collector):
    """Takes every span and keeps none, so that the time is the sender's."""

    def _take(self, request: object, headers: object) -> bool:
        return True


def stored(folder: str, count: int) -> None:
    path = write_trace(folder, "chains", count)
    baseline, _ = measure("-c", BASELINE, path)
    export = ("-m", "tokensan.cli", "export", path, "--limit", "0")
    with Sink("grpc") as sink:
        for name, flags in (("a file", ("--output", "-")), ("a gRPC collector", ())):
            wall, peak = measure(*export, *flags, **sink.variables)
            figures = f"{wall:.1f} s, {wall / baseline:.1f} x json.loads, {peak:.0f} MB"
            print(f"every span of {count:,} records, to {name}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=57_000, help="0 skips these")
    largest = parser.parse_args().records
    with tempfile.TemporaryDirectory() as folder:
        live(folder)
        if largest:
            stored(folder, largest)


if __name__ == "__main__":
    main()
