"""Training programs that know nothing of tokensan. Each has one fault, unless `fault` is false.

They print their losses and a digest of their weights, and count the runs of their own code.
A comment such as `# <rewards>` marks a line that a report must name.
"""

import hashlib
import math
import os
import tempfile

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, SequentialSampler, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback

from tests.programs.specimens import SPECIMENS, V, noted, specimen

BROKEN = "not finite"
FAULTY, CONTROLS = {}, []


def training(control=None, **variants):
    """Add a program for each variant, and one with no fault for the variant `control`."""

    def add(function):
        known = set(SPECIMENS)
        specimen(1, **variants)(function)
        FAULTY.update({name: SPECIMENS[name][0] for name in SPECIMENS.keys() - known})
        if control is not None:
            specimen(0, as_a_control=variants.get(control, {}) | {"fault": False})(function)
            CONTROLS.append([*SPECIMENS][-1])
        return function

    return add


def show_weights(model):
    weights = torch.cat([each.detach().float().flatten() for each in model.parameters()])
    if not (is_finite := bool(weights.isfinite().all())):
        print(BROKEN)
    print("weights", is_finite, hashlib.sha256(weights.numpy().tobytes()).hexdigest())
    return is_finite


def show_loss(loss):
    print(loss.item() if loss.isfinite() else BROKEN)
    return loss


def fit(model, losses, *, accumulate=1, scaler=None, **options):
    """Train on `losses`, an iterator that computes each when it is asked."""
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for number, loss in enumerate(losses, 1):
        scaler.scale(show_loss(loss) / accumulate).backward()
        if number % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return show_weights(model)


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=V, num_hidden_layers=2, attention_dropout=0.1, **sizes, **options)
    )


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj"]))


def with_checkpoints(model, is_reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def compiled(model):
    return torch.compile(model, backend="aot_eager", fullgraph=True)


class Net(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.ReLU())
        self.head, self.checkpoints = nn.Linear(8, 3), checkpoints

    def encode(self, features):
        return self.body(noted("Net.encode", features))

    def forward(self, features):
        if self.checkpoints:
            return self.head(checkpoint(self.encode, features, use_reentrant=False))
        return self.head(self.encode(features))


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class InOrder(Trainer):
    def _get_train_sampler(self, *args, **kwargs):
        return SequentialSampler(self.train_dataset)

    def compute_loss(self, *args, **kwargs):
        return show_loss(super().compute_loss(*noted("compute_loss", args), **kwargs))


def run_trainer(model, data, kind=InOrder, **options):
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
        options = {"per_device_train_batch_size": 2, "num_train_epochs": 1, **quiet, **options}
        trainer = kind(model, TrainingArguments(folder, **options), train_dataset=data)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return show_weights(model)


def texts(count=8):
    return [{"input_ids": ids, "labels": ids.clone()} for ids in torch.randint(V, (count, 6))]


@training(
    "with_lora_and_checkpoints",
    in_a_trainer={},
    with_lora_and_checkpoints={"wrap": lambda model: with_lora(with_checkpoints(model))},
)
def ignored_labels(fault=True, wrap=lambda model: model):
    data = texts()
    for sample in data[4:6] if fault else data[4:5]:
        sample["labels"][1:] = -100  # no token predicts the first
    return run_trainer(wrap(llama()), data)


@training()
def ignored_labels_in_a_loop(fault=True):
    model, features, labels = Net(), torch.randn(8, 4), torch.randint(3, (8,))
    labels[4 : 5 + fault] = -1
    batches = DataLoader(TensorDataset(features, labels), 2)
    return fit(model, (F.cross_entropy(model(x), y, ignore_index=-1) for x, y in batches))


@training(
    "with_accumulation",
    in_a_loop={},
    with_accumulation={"accumulate": 2},
    when_compiled={"make": lambda: compiled(mlp())},
)
def a_nan_feature(fault=True, make=Net, accumulate=1):
    model, features = make(), torch.randn(8, 4)
    features[5, 2] = math.nan if fault else 0
    batches = DataLoader(TensorDataset(features, torch.randn(8, 3)), 2)
    return fit(model, (F.mse_loss(model(x), y) for x, y in batches), accumulate=accumulate)


@training()
def an_infinite_target(fault=True):
    model, targets = Net(), torch.randn(8, 3)
    targets[5, 0] = math.inf if fault else 0

    def losses():
        for features, wanted in DataLoader(TensorDataset(torch.randn(8, 4), targets), 2):
            yield ((model(features) - wanted) ** 2).mean()

    return fit(model, losses())


def policy_loss(logits, rewards):
    advantages = (rewards - rewards.mean()) / rewards.std()  # <rewards>
    weights = advantages.clamp(-5, 5)
    return -(weights[:, None] * logits.log_softmax(-1)[..., 0]).mean()


class PolicyTrainer(InOrder):
    def compute_loss(self, model, inputs, **_):
        return policy_loss(model(inputs["input_ids"]).logits, inputs["rewards"])


@training()
def flat_rewards(fault=True):
    rewards = [0.0, 1.0, 1.0, 0.0, 1.0, float(fault), 0.0, 1.0]
    data = [each | {"rewards": reward} for each, reward in zip(texts(), rewards, strict=True)]
    return run_trainer(llama(), data, PolicyTrainer, remove_unused_columns=False)


@training(
    under_a_scaler={},
    with_lora={"wrap": with_lora},
    with_checkpoints={"wrap": with_checkpoints},
    with_reentrant_checkpoints={"wrap": lambda model: with_checkpoints(model, True)},
)
def an_overflow(fault=True, wrap=lambda model: model):
    model = llama(use_cache=False)
    layer, model = model.model.layers[1].mlp, wrap(model)
    layer.register_forward_hook(lambda *_: noted("hook"))

    def losses():
        for step, ids in enumerate(torch.randint(V, (4, 2, 6)), 1):
            if fault and step == 3:
                layer.up_proj.weight.data *= 1e4
                layer.down_proj.weight.data *= 1e5
            with torch.autocast("cpu", torch.float16):
                loss = model(input_ids=ids, labels=ids).loss
            yield loss

    return fit(model, losses(), scaler=torch.amp.GradScaler("cpu", 8.0))


@training()
def an_overflow_in_its_own_model(fault=True):
    model = Net()
    model.head.weight.data *= 1e3

    def losses():
        for step, features in enumerate(torch.randn(4, 2, 4), 1):
            features[1] *= 1e4 if fault and step == 3 else 1
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(features), torch.tensor([0, 1]))
            yield loss

    return fit(model, losses())


@specimen(0)
def an_overflow_that_the_scaler_skips():
    model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-10)

    def losses():
        for features in torch.randn(4, 2, 4):
            with torch.autocast("cpu", torch.float16):
                loss = model(features).float().square().mean()
            yield loss
        assert scaler.get_scale() < 2**30

    return fit(model, losses(), scaler=scaler)


CONTROLS.append("an overflow that the scaler skips")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 4)

    def forward(self, states, attention_mask):
        states = self.project(noted("Attention.forward", states))
        visible = attention_mask[:, None, :].bool() & torch.ones(5, 5).tril().bool()
        scores = (states @ states.mT).masked_fill(~visible, -math.inf)
        return scores.softmax(-1) @ states


@training(in_its_own_model={}, in_a_librarys={"is_own": False})
def left_padding(fault=True, is_own=True):
    model = Attention() if is_own else nn.MultiheadAttention(4, 1, batch_first=True)
    masks, future = torch.ones(8, 5, dtype=torch.long), torch.ones(5, 5).triu(1).bool()
    masks[5, 0 if fault else -1] = 0

    def losses():
        for x, mask in DataLoader(TensorDataset(torch.randn(8, 5, 4), masks), 2):
            hidden = {"key_padding_mask": mask == 0, "attn_mask": future}
            yield (model(x, mask) if is_own else model(x, x, x, **hidden)[0]).square().mean()

    return fit(model, losses())


def distance(first, second):
    return (first - second).square().sum(-1).sqrt()  # <root>


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = mlp()

    def forward(self, first, second):
        return distance(self.encoder(noted("Pairs.forward", first)), self.encoder(second))


@training(
    "in_the_loss",
    in_the_loss={},
    in_a_module={"place": "module"},
    in_a_checkpoint={"place": "checkpoint"},
)
def a_root_of_zero(fault=True, place="loss"):
    model, (firsts, seconds) = Pairs(), torch.randn(2, 8, 4)
    seconds[5] = firsts[5] + (not fault)
    measure = {
        "loss": lambda *pair: distance(*map(model.encoder, pair)),
        "module": model,
        "checkpoint": lambda *pair: checkpoint(model, *pair, use_reentrant=False),
    }[place]
    batches = DataLoader(TensorDataset(firsts, seconds), 2)
    return fit(model, (measure(*pair).mean() for pair in batches))


@training()
def the_log_of_a_negative_number(fault=True):
    model = Net(checkpoints=True)

    def losses():
        for step, features in enumerate(torch.randn(4, 2, 4), 1):
            shifted = model(features).sigmoid() - (fault and step == 3) * 2
            yield shifted.log().mean()  # <log>

    return fit(model, losses())


@training()
def a_broken_checkpoint(fault=True):
    model = llama()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = math.nan if fault else 0
    return run_trainer(model, texts(4), gradient_accumulation_steps=2)


@training()
def an_unset_buffer(fault=True):
    model, ids = llama(), torch.randint(V, (2, 6))
    if fault:
        model.model.rotary_emb.inv_freq.fill_(math.nan)
    show_loss(loss := model(ids, labels=ids).loss).backward()  # with no optimizer so far
    torch.optim.SGD(model.parameters(), 0.1).step()
    return loss.isfinite() and show_weights(model)


@specimen(1)
def training_on_two_ranks():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    folder, child = tempfile.mkdtemp(dir="."), os.fork()
    rank = int(child == 0)
    store = distributed.FileStore(f"{folder}/store", 2)
    distributed.init_process_group("gloo", store=store, world_size=2, rank=rank)
    model, features = nn.parallel.DistributedDataParallel(Net()), torch.randn(16, 4)
    features[11, 0] = math.nan
    batches = DataLoader(features, 2, sampler=range(rank, 16, 2))
    if rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    fit(model, (model(each).square().mean() for each in batches))
    distributed.barrier()
    if rank:
        os._exit(0)
    os.waitpid(child, 0)
