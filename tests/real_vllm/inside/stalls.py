"""Leaves a request waiting in an offline engine that nobody steps."""

from vllm import SamplingParams


def add_a_request(llm):
    llm.llm_engine.add_request("waits", "the quick brown fox", SamplingParams(max_tokens=2))


def finish(llm):
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
