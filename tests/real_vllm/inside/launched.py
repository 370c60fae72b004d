"""Runs in a rig, once for each rank, as under torchrun: each has an `LLM` and its scheduler."""

import json
import os
from pathlib import Path

from vllm import LLM

from tests.real_vllm.inside.offline import generate

if __name__ == "__main__":
    job = json.loads(Path("job.json").read_text())
    samples = generate(LLM(**job["options"]), job["requests"])
    Path(f"samples-{os.environ['RANK']}.json").write_text(json.dumps(samples))
    os._exit(0)
