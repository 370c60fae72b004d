"""A built rig: its programs, its environment, and the engine settings that the scenarios share."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.real_vllm import checkpoints, drafter_checkpoints
from tests.support.client import PATIENCE
from tests.support.fork_server import kill_group
from tests.support.live_files import records_so_far
from tests.support.rigs import CHECKOUT, RIGS

DRAFT_TOKENS = 4
# vLLM's own choice of compile mode and graphs, with few shapes to capture.
COMPILED = {
    "enforce_eager": False,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
}
# Runs a command with a network of its own. All its processes end with the first one.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
DEVICE_PATH = {"TOKENSAN_BACKEND": "triton"}


@dataclass(frozen=True)
class Rig:
    version: str

    def program(self, name):
        return str(RIGS / self.version / "bin" / name)

    def environment(self, scratch, **extra):
        """Keeps vLLM on the CPU and on this machine, and the caller's settings out of it."""
        dropped = ("TOKENSAN_", "OTEL_", "VLLM_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(dropped)}
        return inherited | {
            "CPU_RIG_SCRATCH": str(scratch),
            "CUDA_VISIBLE_DEVICES": "",  # If it is unset, vLLM turns Triton off.
            "DO_NOT_TRACK": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "TOKENIZERS_PARALLELISM": "false",
            "TORCHDYNAMO_DISABLE": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(RIGS / self.version / "cache/inductor"),
            "TRITON_INTERPRET": "1",
            "VLLM_CACHE_ROOT": str(RIGS / self.version / "cache"),
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # Each spawned process imports vLLM again.
            **extra,
        }

    def start(self, command, folder, log, **environment):
        """Starts a command in a process group of its own, which `stop` ends."""
        with open(log, "ab") as output:
            return subprocess.Popen(
                command,
                cwd=folder,
                env=self.environment(folder, **environment),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )


@dataclass(frozen=True)
class Runner:
    """One of vLLM's model runners, in one rig."""

    rig: Rig
    generation: int

    def __str__(self):
        return f"{self.rig.version}-V{self.generation}"

    @property
    def environment(self):
        if self.rig.version != "0.24.0":  # The only rig that runs both.
            return {}
        return {"VLLM_USE_V2_MODEL_RUNNER": str(self.generation - 1)}


V1_17 = Runner(Rig("0.17.1"), 1)
V1_24 = Runner(Rig("0.24.0"), 1)
V2_24 = Runner(Rig("0.24.0"), 2)
V2_36 = Runner(Rig("0.36.0"), 2)
# For the differential test. `make test-newest` names the rig that has the newest release.
NEWEST = Runner(Rig(os.environ.get("NEWEST_RIG", "0.36.0")), 2)
RUNNERS = [V1_17, V1_24, V2_24, V2_36]


class Trace:
    """A trace folder, read as a user reads it: by `tokensan explain`."""

    def __init__(self, rig, folder):
        self.rig = rig
        self.folder = Path(folder)

    def explain(self, *flags):
        command = [self.rig.program("tokensan"), "explain", str(self.folder), *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def incidents(self, request_id=None):
        """All incidents, or those whose request id holds the given one, as `cmpl-ID-0` does."""
        found = json.loads(self.explain("--json"))["incidents"]
        return [one for one in found if not request_id or request_id in (one["request_id"] or "")]

    def records(self, event=None):
        files = sorted(self.folder.glob("*.jsonl"))
        records = [record for file in files for record in records_so_far(file)]
        return [record for record in records if event in (None, record["event"])]


def engine_options(drafter=None, vocab=checkpoints.SMALL_VOCAB, drafts=DRAFT_TOKENS, **overrides):
    """Arguments for `LLM`. The drafter is None, one of vLLM's methods, or "self".

    "self" is the target as its own draft model: all of a greedy request's drafts are accepted.
    `speculation` holds further fields of the speculative config.
    """
    options = {
        "model": overrides.get("model") or checkpoints.target(vocab),
        "dtype": "float32",
        "enforce_eager": True,
        "async_scheduling": True,
        "block_size": 16,
        "max_model_len": 256,
        "max_num_seqs": 8,
        "max_num_batched_tokens": 256,
    }
    if drafter:
        speculation = {"method": drafter, "num_speculative_tokens": drafts}
        if drafter == "ngram":
            speculation |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
        elif drafter == "mtp":  # It is part of its target.
            options["model"] = overrides.get("model") or drafter_checkpoints.mimo()
        elif drafter == "dflash":
            speculation["model"] = drafter_checkpoints.dflash()
        elif drafter == "self":
            speculation |= {"method": "draft_model", "model": options["model"]}
        else:
            make = checkpoints.eagle if drafter == "eagle" else checkpoints.draft
            speculation["model"] = make(vocab)
        options["speculative_config"] = speculation | overrides.pop("speculation", {})
    return options | overrides


def as_flags(options):
    """The same arguments, for a command line."""
    flags = []
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no-{name}")
        else:
            flags += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return flags


def skip_unless_isolated():
    import pytest  # The rigs, which import this module too, do not have it.

    try:
        subprocess.run([*ISOLATED, "ip", "link"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("several hosts need `ip`, and an `unshare` that can make a network namespace")


def stop(process):
    """Asks a process from `Rig.start` to end, then ends what is left of its group."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(30)
    kill_group(process.pid)
    process.wait()


def importable_from_checkout(module):
    """Arguments for a rig's Python that run one of these modules from any working directory.

    PYTHONPATH would do, but children would inherit it, and with it the checkout's folder names.
    """
    code = f"import runpy, sys; sys.path.append({str(CHECKOUT)!r}); "
    return ["-c", code + f"runpy.run_module({module!r}, run_name='__main__')"]
