"""Programs that know nothing of tokensan, clean and faulty, and that count their own code's runs.

`main(FOLDER)` imports PyTorch once, and runs each in a forked process that ends as a
script does. FOLDER gets an account of each: what it printed, how it ended, and what it had drawn.
"""

import atexit
import ctypes
import functools
import gc
import hashlib
import json
import math
import os
import random
import sys
from collections import Counter, deque
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models
from torch import nn, tensor
from torch.utils.data import DataLoader, Dataset, Subset, default_collate
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

V = 20
TABLE, BAD = torch.ones(3, 5), tensor([0, 4, 9])
PROMPTS = tensor([[3, 8, 2], [4, 9, 6]])
SPECIMENS = {}  # each with the number of incidents that it should give

runs = Counter()
generator = torch.Generator()


def specimen(incidents, **variants):
    def add(function):
        for name, arguments in variants.items() or [("", {})]:
            label = f"{function.__name__} {name}".strip().replace("_", " ")
            SPECIMENS[label] = functools.partial(function, **arguments), incidents
        return function

    return add


def noted(name, value=None):
    """Stands for code with effects: it is counted, and draws from every source of randomness."""
    runs[name] += 1
    random.random(), np.random.rand(), torch.rand(1), torch.rand(1, generator=generator)
    return value


def llama(kind=LlamaForCausalLM):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=V, num_hidden_layers=1, eos_token_id=None, **sizes)
    return kind(config).eval()


class Samples(Dataset):
    def __init__(self, bad=None):
        self.bad = bad

    def __len__(self):
        return noted("__len__", 8)

    def __getitem__(self, index):
        return noted("__getitem__", {"ids": tensor([1, V if index == self.bad else index])})


class LazyBatch(Mapping):
    def __init__(self, samples):
        self.samples = samples

    def __getitem__(self, name):
        return noted("LazyBatch.__getitem__", default_collate(self.samples)[name])

    def __iter__(self):
        return noted("LazyBatch.__iter__", iter(["ids"]))

    def __len__(self):
        return 1


class LazyIndices:
    def __len__(self):
        return 4

    def __getitem__(self, place):
        return noted("LazyIndices.__getitem__", [1, 3, 5, 7][place])


def collate(samples):
    return noted("collate", default_collate(samples))


LOADERS = {
    "with_a_collate_function": {"load": lambda data: DataLoader(data, 4, True, collate_fn=collate)},
    "with_lazy_batches": {"load": lambda data: DataLoader(data, 4, collate_fn=LazyBatch)},
    "with_a_lazy_subset": {"load": lambda data: DataLoader(Subset(data, LazyIndices()), 2)},
    "with_a_lazy_sampler": {"load": lambda data: DataLoader(data, batch_sampler=[LazyIndices()])},
}


@specimen(0, **LOADERS)
def training(load, bad=None):
    table = nn.Embedding(V, 3)
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    for batch in load(Samples(bad)):
        loss = F.cross_entropy(table(batch["ids"])[:, 1], batch["ids"][:, 0])
        loss.backward()
        optimizer.step()
        print(loss.item())


@specimen(1, **LOADERS)
def a_bad_sample(load):
    training(load, bad=5)


class Source:
    def __init__(self):
        self.queue = deque([BAD] * 3)

    @property
    def ids(self):
        return noted("Source.ids", self.queue.popleft())

    def __getitem__(self, key):
        return noted("Source.__getitem__", BAD)

    def __getattr__(self, name):
        return noted(f"Source.{name}", BAD)

    def __add__(self, other):
        return noted("Source.__add__", BAD)


@specimen(
    1,
    from_a_property={"index": lambda source: TABLE.index_select(1, source.ids)},
    from_an_item={"index": lambda source: TABLE[:, source["ids"]]},
    from_a_computed_attribute={"index": lambda source: TABLE.gather(1, source.other[:, None])},
    from_an_operator={"index": lambda source: TABLE[:, source + 1]},
    drawn={"index": lambda source: TABLE[:, torch.randint(5, 9, (2,), generator=generator)]},
)
def an_index(index):
    index(Source())


@specimen(1)
def an_index_from_an_iterator():
    rows = map(noted, ["row"] * 4, [0, 1, 9, 2])
    pairs = zip(rows, range(2), strict=False)
    atexit.register(lambda: print(list(rows)))
    TABLE[:, tensor(list(pairs))[:, 0] + 7]


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(V, 2)

    @property
    def config(self):
        return noted("Wrapper.config")

    def named_modules(self, *args, **kwargs):
        return noted("Wrapper.named_modules", super().named_modules(*args, **kwargs))

    def forward(self, ids):
        return self.embed_tokens(noted("Wrapper.forward", ids))


class OwnTokenizer(PreTrainedTokenizerFast):
    def __len__(self):
        return noted("OwnTokenizer.__len__", super().__len__())


def tokenizer():
    return OwnTokenizer(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, unk_token="a")))


@specimen(1)
def a_model_and_a_tokenizer_of_its_own():
    _words = tokenizer()
    Wrapper()(tensor([[1, V]]))


@specimen(1)
def decoding_the_ignored_label():
    tokenizer().decode([0, -100])


@specimen(
    1,
    of_an_embedding={"fail": lambda: nn.Embedding(5, 2)(BAD)},
    of_max_norm={"fail": lambda: nn.Embedding(5, 2, max_norm=0.1)(BAD)},
    under_vmap={"fail": lambda: torch.vmap(nn.Embedding(5, 2))(BAD[:, None])},
    when_compiled={"fail": lambda: torch.compile(nn.Embedding(5, 2), backend="aot_eager")(BAD)},
)
def an_error_that_is_printed_and_raised(fail):
    try:
        fail()
    except Exception as error:
        print(type(error), error.args)
        raise


@specimen(1)
def a_bad_label():
    F.cross_entropy(TABLE, BAD)


class OwnLlama(LlamaForCausalLM):
    def forward(self, input_ids=None, **rest):
        return super().forward(noted("OwnLlama.forward", input_ids), **rest)


SEARCHES = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "assisted": {"prompt_lookup_num_tokens": 2},
}


@specimen(0, **SEARCHES, with_beams={"num_beams": 2})
def generation(model=None, prompts=PROMPTS, **search):
    model = model or llama()
    model.model.norm.register_forward_hook(lambda *_: noted("hook"))
    processors = [lambda ids, scores: noted("processor", scores)]
    prompts = prompts[-1:] if "prompt_lookup_num_tokens" in search else prompts
    print(model.generate(prompts, max_new_tokens=3, logits_processor=processors, **search))


@specimen(1, **SEARCHES, with_its_own_model={"kind": OwnLlama})
def a_nan_in_one_row(kind=LlamaForCausalLM, **search):
    model = llama(kind)
    model.model.embed_tokens.weight.data[9] = math.nan
    generation(model, prompts=tensor([[3, 3, 3], [4, 9, 6]]), suppress_tokens=[9], **search)


@specimen(0)
def a_lone_infinite_logit(**search):
    model = llama()
    model.lm_head = nn.Linear(8, V)
    model.lm_head.bias.data[7] = math.inf
    generation(model, **search)


@specimen(1)
def sampling_from_an_infinite_logit():
    a_lone_infinite_logit(do_sample=True)


def write_account(path):
    error = getattr(sys, "last_value", None)
    tensors = (torch.get_rng_state(), generator.get_state())
    states = (random.getstate(), np.random.rand(), *(each.tolist() for each in tensors))
    account = {
        "exception": error and [repr(type(error)), str(error)],
        "random state": hashlib.sha256(repr(states).encode()).hexdigest(),
        "runs": runs,
    }
    path.write_text(json.dumps(account))


def main(folder):
    accounts = {}
    import torch._dynamo  # here, and not in each process

    # These spare each process most of the work of ending, and leave its status as it is.
    gc.freeze()
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    for name, (program, _) in SPECIMENS.items():
        output, account = folder / "output", folder / "account"
        if (pid := os.fork()) == 0:
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
            for seed in (random.seed, np.random.seed, torch.manual_seed, generator.manual_seed):
                seed(0)
            atexit.register(write_account, account)
            return program()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        seen = {"status": status, "output": output.read_text(), **json.loads(account.read_text())}
        accounts[name] = {"pid": pid, "seen": seen}
        account.unlink()
    return (folder / "accounts.json").write_text(json.dumps(accounts))
