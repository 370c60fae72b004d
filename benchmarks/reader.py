"""Time and peak memory of `tokensan explain` and `tokensan export` on large traces.

    python benchmarks/reader.py [--records 570000] [--shape chains]

The baseline is a process that only passes each line of the same file to `json.loads`.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from pathlib import Path

from tokensan.tracer.records import COMMON_FIELDS, Event

VOCABULARY = 151936
CHAIN = (
    Event.REQUEST,
    Event.LOGITS,
    Event.RECOVERED,
    Event.NEXT_TOKEN,
    Event.ROTATION,
    Event.EMBEDDING,
    Event.OUTCOME,
)
STACK = [
    f"/usr/lib/python3/dist-packages/vllm/v1/worker/gpu_model_runner.py:{line} in execute_model"
    for line in range(3000, 3008)
]
BASELINE = """import gzip, json, sys
path = sys.argv[1]
if path.endswith(".log"):
    for line in open(path, encoding="utf-16"):
        json.loads(line[line.index("{") :])
else:
    for line in (gzip.open if path.endswith(".gz") else open)(path, "rt"):
        json.loads(line)"""
COMMANDS = ("explain", "explain --markdown", "explain --json", "export --output -")


def lines(count: int, events: tuple[Event, ...], host: str = "server") -> Iterator[str]:
    start = datetime(2026, 1, 1, tzinfo=timezone.utc)
    for number in range(count):
        request, place = divmod(number, len(events))
        record = dict.fromkeys(COMMON_FIELDS) | {
            "v": 1,
            "time": (start + timedelta(milliseconds=number)).isoformat(timespec="microseconds"),
            "event": events[place],
            "severity": "fault",
            "run_id": "benchmark",
            "request_id": f"cmpl-{request:016x}",
            "engine_request_id": f"cmpl-{request:016x}-0",
            "step": request,
            "cause": "all_masked_logits",
            "policy": "drop",
            "host": host,
            "pid": 4242,
        }
        if events[place] == Event.REQUEST:
            record |= {"parameters": {"min_tokens": 10}, "constraints": ["structured_outputs"]}
        elif events[place] == Event.OUTCOME:
            record["outcome"] = "request_failed"
        else:
            record |= {"value": VOCABULARY, "bound": VOCABULARY, "action": "failed", "stack": STACK}
        yield json.dumps(record) + "\n"


def chains(count: int) -> Iterator[str]:
    return lines(count, CHAIN)


def single_hops(count: int) -> Iterator[str]:
    """The worst case: each record is an incident, and is still open when the engine stops."""
    yield from lines(count - 1, (Event.EMBEDDING,))
    stop = {"v": 1, "time": "2100-01-01", "event": Event.ENGINE_STOPPED, "run_id": "benchmark"}
    yield json.dumps(stop) + "\n"


def docker_log(count: int) -> Iterator[str]:
    return (json.dumps({"log": line, "stream": "stderr"}) + "\n" for line in chains(count))


def server_log(count: int) -> Iterator[str]:
    return (f"(EngineCore pid=4242) {line}" for line in chains(count))


def two_hosts(count: int) -> Iterator[str]:
    """One file after the other, so the halves of an incident are far apart."""
    requests = count // (2 * len(CHAIN) - 2)
    yield from lines(count - requests * (len(CHAIN) - 2), CHAIN)
    yield from lines(requests * (len(CHAIN) - 2), CHAIN[1:-1], host="worker")


SHAPES = {
    "chains": chains,
    "gzip": chains,
    "docker": docker_log,
    "utf-16-log": server_log,
    "two-hosts": two_hosts,
    "single-hops": single_hops,
}
FILE_NAMES = {"gzip": "trace.jsonl.gz", "utf-16-log": "server.log"}


def write_trace(folder: str, shape: str, count: int) -> str:
    path = Path(folder, FILE_NAMES.get(shape, "trace.jsonl"))
    saved_as = {"encoding": "utf-16", "newline": "\r\n"} if shape == "utf-16-log" else {}
    with gzip.open(path, "wt", 1) if shape == "gzip" else path.open("w", **saved_as) as file:
        file.writelines(SHAPES[shape](count))
    os.sync()  # or the first command would pay for the writing
    return str(path)


def measure(*arguments: str, **variables: str) -> tuple[float, float]:
    """Seconds on the clock, and peak megabytes."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | variables,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(f"{' '.join(arguments)} failed: {errors.read()}")
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=570_000, help="of the larger traces")
    parser.add_argument("--shape", choices=SHAPES, help="default: each in turn")
    options = parser.parse_args()
    print(f"{'trace':12}{'records':>10}  {'command':19}{'wall s':>7}{'ratio':>7}{'MB':>6}")
    for shape in [options.shape] if options.shape else SHAPES:
        for count in (options.records // 10, options.records):
            with tempfile.TemporaryDirectory() as folder:
                path = write_trace(folder, shape, count)
                baseline, _ = measure("-c", BASELINE, path)
                print(f"{shape:12}{count:10,}  {'json.loads':19}{baseline:7.1f}", flush=True)
                for command in COMMANDS:
                    wall, peak = measure("-m", "tokensan.cli", *command.split(), path)
                    figures = f"{wall:7.1f}{wall / baseline:7.1f}{peak:6.0f}"
                    print(f"{shape:12}{count:10,}  {command:19}{figures}", flush=True)


if __name__ == "__main__":
    main()
