"""Tiny models and tokenizers, and a way to run a function as a guarded program in this process."""

import tempfile
from typing import NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tokensan.probes import activate

V = 40
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


class Ended(NamedTuple):
    result: object
    error: Exception | None
    incidents: list

    @property
    def incident(self):
        (only,) = self.incidents
        return only

    @property
    def report(self):
        return " ".join(str(self.error).split())


def run(program, policy="drop", **settings):
    """An error that `program` raises counts as uncaught."""
    result = error = None
    with tempfile.TemporaryDirectory() as folder:
        guard = activate(policy, folder, **settings)
        try:
            with guard:
                result = program()
        except Exception as raised:
            error = raised
        return Ended(result, error, guard.incidents)


def llama(vocab_size=V, layers=1, kind=LlamaForCausalLM, **options):
    options = {"eos_token_id": None, "pad_token_id": 0, **SIZES, **options}
    return kind(LlamaConfig(vocab_size=vocab_size, num_hidden_layers=layers, **options)).eval()


def tokenizer(size=V, **special):
    words = {"<unk>": 0} | {f"t{number}": number for number in range(1, size)}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", **special)
