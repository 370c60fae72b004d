"""Measures how far two honest computations of the same KV lie apart on this host's device."""

import random

import pytest
import torch
from huggingface_hub import snapshot_download

from tests.support.engine import generate, guarded, new_engine, write_tiny_model
from tests.support.wrapped import stored, wait_until
from tokensan.probes.diagnosis.audit.comparison import THRESHOLD

TRAINED, REQUESTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 200


def model_for(device, folder):
    """A GPU host may have no network, and a CPU only rehearses."""
    if device == "cuda":
        try:
            return snapshot_download(TRAINED, local_files_only=True)
        except OSError:
            pass
    return write_tiny_model(folder / "random")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_honest_errors_stay_under_the_threshold(tmp_path, capsys, dtype):
    device, dice = "cuda" if torch.cuda.is_available() else "cpu", random.Random(0)
    count, model = REQUESTS if device == "cuda" else 6, model_for(device, tmp_path)
    openings = [[dice.randrange(300, 1000) for _ in range(90)] for _ in range(count // 3)]
    bodies = [
        {"prompt": dice.choice(openings)[: dice.randrange(20, 90)], "max_tokens": 16, "seed": seed}
        for seed in range(count)
    ]
    options = {"device": device, "dtype": dtype, "max_num_batched_tokens": 64, "max_model_len": 128}
    with guarded(tmp_path, "trace", TOKENSAN_AUDIT="1") as guard:
        generate(guard(new_engine(model, **options)), *bodies)
        assert stored(tmp_path, "kv_mismatch") == []
        wait_until(lambda: sum(each["passed"] for each in stored(tmp_path, "kv_audits")) == count)
    largest = max(each["largest_error"] for each in stored(tmp_path, "kv_audits"))
    with capsys.disabled():
        print(f"\n{device}, {dtype}, {model}: the largest honest error is {largest} of {THRESHOLD}")
