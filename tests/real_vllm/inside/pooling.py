"""Runs in a rig: an offline `LLM` with a pooling model."""


def embed(llm, texts):
    return [output.outputs.embedding for output in llm.embed(texts, use_tqdm=False)]


def errors(llm, texts):
    return [output.error and output.error.message for output in llm.embed(texts, use_tqdm=False)]


def score(llm, query, texts):
    return [output.outputs.score for output in llm.score(query, texts, use_tqdm=False)]
