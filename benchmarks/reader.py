"""Time and peak memory of `tokensan explain` on large traces, in every output mode.

    python benchmarks/reader.py [--records 1000000] [--shape chains]

The baseline is a process that only passes each line of the same file to `json.loads`.
"""

import argparse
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
# The events of one incident. One record to an incident is the worst case for the index.
SHAPES = {"chains": CHAIN, "single-hops": (Event.EMBEDDING,)}
STACK = [
    f"/usr/lib/python3/dist-packages/vllm/v1/worker/gpu_model_runner.py:{line} in execute_model"
    for line in range(3000, 3008)
]
BASELINE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def lines(count: int, events: tuple[Event, ...]) -> Iterator[str]:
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
            "host": "server",
            "pid": 4242,
        }
        if events[place] == Event.REQUEST:
            record |= {"parameters": {"min_tokens": 10}, "constraints": ["structured_outputs"]}
        elif events[place] == Event.OUTCOME:
            record["outcome"] = "request_failed"
        else:
            record |= {"value": VOCABULARY, "bound": VOCABULARY, "action": "failed", "stack": STACK}
        yield json.dumps(record) + "\n"


def measure(*arguments: str) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and peak megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="of the larger traces")
    parser.add_argument("--shape", choices=SHAPES, help="default: each in turn")
    options = parser.parse_args()
    print(f"{'trace':12}{'records':>10}  {'mode':11}{'wall s':>7}{'CPU s':>7}{'ratio':>7}{'MB':>6}")
    for shape in [options.shape] if options.shape else SHAPES:
        for count in (options.records // 10, options.records):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "trace.jsonl")
                with path.open("w") as file:
                    file.writelines(lines(count, SHAPES[shape]))
                _, baseline, _ = measure("-c", BASELINE, str(path))
                for flags in ((), ("--json",), ("--markdown",)):
                    wall, cpu, peak = measure("-m", "tokensan.cli", "explain", str(path), *flags)
                    mode = flags[0] if flags else "text"
                    figures = f"{wall:7.1f}{cpu:7.1f}{cpu / baseline:7.1f}{peak:6.0f}"
                    print(f"{shape:12}{count:10,}  {mode:11}{figures}", flush=True)


if __name__ == "__main__":
    main()
