"""Programs with one mistake each. As a script, it runs each in a process, with its own log."""

import gc
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist
import transformers
from torch import tensor
from torch.utils.data import DataLoader, DistributedSampler

from tests.support.programs import SIZES, V, llama, tokenizer

PROMPT = tensor([[3, 8, 2]])
ONE_LAYER = {"vocab_size": V, "num_hidden_layers": 1, **SIZES}


def added_token():
    model, words = llama(), tokenizer()
    words.add_tokens(["[TOOL]"])
    model.generate(words("t4 [TOOL]", return_tensors="pt").input_ids, max_new_tokens=1)


def ignore_index_decoded():
    tokenizer().batch_decode(tensor([[4, 5, 6], [7, -100, -100]]).numpy())


def float16_overflow():
    model = llama(layers=2, initializer_range=0.4)
    model.model.layers[1].mlp.up_proj.weight.data *= 600
    model.model.layers[1].mlp.down_proj.weight.data *= 600
    model.half().generate(PROMPT, max_new_tokens=2, do_sample=True)


def labels_from_one():
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**ONE_LAYER))
    model(PROMPT.repeat(3, 1), labels=tensor([1, 1, 2]))


def _with_box(box):
    model = transformers.LayoutLMModel(transformers.LayoutLMConfig(**ONE_LAYER))
    model(PROMPT, tensor([[[0, 0, 9, 9], box, [1, 1, 2, 2]]]))


def negative_box():
    _with_box([5, -9, 30, 30])


def upside_down_box():
    _with_box([5, 50, 30, 15])


def marker_and_penalty():
    model = llama()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: args[0].clamp(min=0))
    model.generate(tensor([[4, 6, -300]]), max_new_tokens=2, repetition_penalty=1.3)


def two_vocabularies():
    policy, reward = llama(90), llama(10, kind=transformers.LlamaForSequenceClassification)
    reward(policy.generate(PROMPT, max_new_tokens=2, sequence_bias={(70,): 99.0}))


def too_long_for_bert():
    model = transformers.BertModel(transformers.BertConfig(**ONE_LAYER, max_position_embeddings=16))
    for ids in DataLoader([torch.full((length,), 5) for length in (16, 21, 3)]):
        model(ids)


def _train(rank, store):
    dist.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(llama(), broadcast_buffers=False)
    data = [tensor([1, V if number == 5 else 2]) for number in range(8)]
    with torch.no_grad():
        for ids in DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False)):
            model(ids)


def one_rank_of_two():
    with tempfile.TemporaryDirectory() as store:
        torch.multiprocessing.start_processes(_train, (store,), 2, start_method="fork")


# Each program, with what its output must say.
ANSWERS = {
    added_token: [f"added token [TOOL]; the tokenizer has {V + 1} ids", "resize_token_embeddings"],
    ignore_index_decoded: ["-100 is no token", "row 1, column 1", "tokenizer.pad_token_id"],
    float16_overflow: ["output position 0", "model.layers.1.mlp", "use bfloat16"],
    labels_from_one: ["row 2 of the argument labels", "num_labels is 2", "count the labels from 0"],
    negative_box: ["index -9", "column 1, entry 1 of the argument bbox", "fix the boxes"],
    upside_down_box: ["index -35", "computed from bbox", "column 1", "fix the boxes"],
    marker_and_penalty: ["-300 stands in the prompt", "column 2", f"logits {V} wide"],
    two_vocabularies: ["generate() of another model made this id", "tokenize the text again"],
    too_long_for_bert: ["21 tokens, and the limit is 16", "1 in the dataset", "truncate"],
    one_rank_of_two: ["on rank 1", "5 in the dataset", "of the argument input_ids"],
}


def _run(program):
    torch.manual_seed(0)
    with open(f"{program.__name__}.log", "w") as log:
        os.dup2(log.fileno(), 2)
    program()


if __name__ == "__main__":
    _imported_once = transformers.BertModel, transformers.LayoutLMModel
    gc.freeze()  # a search for tokenizers then need not touch all that the imports have made
    for each in ANSWERS:
        child = multiprocessing.get_context("fork").Process(target=_run, args=[each])
        child.start()
        child.join()
