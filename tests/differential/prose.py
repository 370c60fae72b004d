"""Clean traffic in English, for a trained model whose audits must all pass."""

import random
import re
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tests.support.wrapped import wait_until

DENSE, EXPERTS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


def trained_model(name=DENSE):
    return snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"])


def prompts(seed, count, model=DENSE, lengths=None):
    """Pieces of Python's reference manual. Every third goes on from an earlier one."""
    text = re.sub(r"[ \n]+", " ", " ".join(topics.values()))
    ids = Tokenizer.from_file(f"{trained_model(model)}/tokenizer.json").encode(text).ids
    dice, starts = random.Random(seed), []
    last_start = len(ids) - (lengths[1] if lengths else 400)
    for number in range(count):
        is_a_repeat = number % 3 == 2
        starts.append(dice.choice(starts[-16:]) if is_a_repeat else dice.randrange(last_start))
        length = dice.randrange(*lengths or ((100, 140) if number % 50 == 49 else (18, 44)))
        yield ids[starts[-1] : starts[-1] + length]


def assert_all_passed(trace, count):
    """Gives the largest error."""

    def total(*names):
        return sum(each[name] for each in trace.records("kv_audits") for name in names)

    assert trace.incidents() == []
    assert trace.records("probe_error") == []
    wait_until(lambda: total("passed", "skipped") >= count)
    assert (total("passed"), total("skipped")) == (count, 0)
    return max(each["largest_error"] for each in trace.records("kv_audits"))
