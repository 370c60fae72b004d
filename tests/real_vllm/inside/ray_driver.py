"""Runs in a rig: one offline `LLM` on a Ray cluster. Reads job.json and writes samples.json."""

import json
import os
from pathlib import Path

from vllm import LLM

from tests.real_vllm.inside import offline

if __name__ == "__main__":
    job = json.loads(Path("job.json").read_text())
    llm = LLM(**job["options"])
    Path("samples.json").write_text(json.dumps(offline.run(llm, job["requests"])))
    os._exit(0)  # vLLM's exit handler runs after Ray's and connects again, which can segfault.
