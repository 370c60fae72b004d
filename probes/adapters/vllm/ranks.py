"""Brings every rank's verdicts to the scheduler, together with the tokens of their step.

vLLM keeps the output of one rank, unless a KV connector needs them all. We ask its executor for all
in the same way, so a verdict is never late and needs no connection of our own between hosts.
"""

import sys
from typing import Any, TypeVar

import torch

from tokensan.probes import Call, Probe, Verdict, contained
from tokensan.probes.adapters.vllm import messages
from tokensan.probes.adapters.vllm.messages import Answer
from tokensan.probes.attaching.patching import coverage

T = TypeVar("T")
_GROUPS = "vllm.distributed.parallel_state"


class Route:
    """The ways in which the verdicts of all ranks can reach a scheduler."""

    ALONE = "alone"
    REPLIES = "replies"  # the executor waits for every rank's reply
    RAY_GRAPH = "ray graph"  # the same for the last stage, to which the others pass theirs on
    PEERS = "peers"  # each rank has a scheduler, and those exchange them
    SOCKET = "socket"  # an unknown executor: the ledger's side channel, on one host


def route_of(config: Any) -> str:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher":
        is_alone = parallel.tensor_parallel_size * parallel.pipeline_parallel_size == 1
        return Route.ALONE if is_alone else Route.PEERS
    if parallel.world_size == 1:
        return Route.ALONE
    executor = sys.modules["vllm.v1.executor.abstract"].Executor.get_class(config)
    modules = {each.__module__ for each in executor.__mro__}
    for route, probe in ((Route.REPLIES, _REPLIES), (Route.RAY_GRAPH, _RAY_GRAPH)):
        if probe.module in modules and coverage([probe]).attached:
            return route
    return Route.SOCKET


def by_stage(answers: list[Answer], config: Any) -> list[list[list[Verdict]]]:
    """Return each rank's verdicts, by pipeline stage. A rank that did not answer has none."""
    parallel = config.parallel_config
    width = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    stages = [
        [each.verdicts for each in answers if each.stage == stage]
        for stage in range(parallel.pipeline_parallel_size)
    ]
    return [ranks + [[]] * (width - len(ranks)) for ranks in stages]


def count(config: Any) -> int:
    """Return how many ranks answer for each step."""
    return sum(map(len, by_stage([], config)))


def with_peers(values: list[T]) -> list[T]:
    """Return the values of all the schedulers that an external launcher runs in step."""
    groups = sys.modules[_GROUPS]
    for group in (groups.get_tp_group(), groups.get_pp_group()):
        if group.world_size == 1:
            continue
        total = torch.tensor([len(values)], device="cpu")
        torch.distributed.all_reduce(total, group=group.cpu_group)
        if total.item():
            by_rank: list[list[T]] = [[]] * group.world_size
            torch.distributed.all_gather_object(by_rank, values, group=group.cpu_group)
            values = [value for each in by_rank for value in each]
    return values


def of_all_peers(answers: list[Answer], scheduler: Any) -> list[Answer]:
    """Return the answers of all of an external launcher's ranks, with this one's request ids.

    Each rank gives a request another random id, but all hold their requests in the same order.
    """
    own = scheduler.requests
    shared = with_peers([(answer, list(own)) for answer in answers])
    return [_renamed(answer, dict(zip(ids, own, strict=False))) for answer, ids in shared]


def _renamed(answer: Answer, ids: dict[str | None, str]) -> Answer:
    verdicts = [
        each._replace(request_id=ids.get(each.request_id, each.request_id))
        for each in answer.verdicts
    ]
    return answer._replace(verdicts=verdicts)


def stage() -> int:
    return int(sys.modules[_GROUPS].get_pp_group().rank_in_group)


def is_first_stage() -> bool:
    return bool(sys.modules[_GROUPS].get_pp_group().is_first_rank)


def is_last_stage() -> bool:
    return bool(sys.modules[_GROUPS].get_pp_group().is_last_rank)


def is_first_shard() -> bool:
    return bool(sys.modules[_GROUPS].get_tp_group().rank_in_group == 0)


def returns_output() -> bool:
    """Return whether this is the last pipeline stage's first rank, whose output vLLM keeps."""
    groups = sys.modules[_GROUPS]
    context_parallel = getattr(groups, "_PCP", None)
    return bool(
        is_last_stage()
        and is_first_shard()
        and (context_parallel is None or context_parallel.rank_in_group == 0)
    )


class _Aggregator:
    """Moves all answers onto the output that vLLM keeps, and then lets a connector do the same."""

    def __init__(self, connectors: Any) -> None:
        self._connectors = connectors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connectors, name)

    def aggregate(self, outputs: list[Any], output_rank: int = 0) -> Any:
        _move_answers(outputs, output_rank)
        if self._connectors is None:
            return outputs[output_rank]
        return self._connectors.aggregate(outputs, output_rank=output_rank)


def _collect_answers(outputs: list[Any], output_rank: int) -> None:
    if answers := [answer for each in outputs for answer in messages.take_answers(each)]:
        messages.put_answers(outputs[output_rank], answers)


_move_answers = contained("the other ranks' verdicts", _collect_answers)


def _ask_every_rank(call: Call) -> None:
    """Have all ranks reply to the call that ends a step."""
    executor, method = call["self"], call["method"]
    if method == "sample_tokens" or (
        method == "execute_model" and executor.model_config.runner_type == "pooling"
    ):
        call["kv_output_aggregator"] = _Aggregator(call["kv_output_aggregator"])


def _ask_the_last_stage(call: Call) -> None:
    executor = call["self"]
    if not isinstance(executor.kv_output_aggregator, _Aggregator):
        executor.kv_output_aggregator = _Aggregator(executor.kv_output_aggregator)
        executor.has_connector = True


_REPLIES = Probe(
    "all ranks' replies",
    "vllm.v1.executor.multiproc_executor",
    "MultiprocExecutor.collective_rpc",
    ("method", "kv_output_aggregator"),
    before=_ask_every_rank,
    optional=True,
)
_RAY_GRAPH = Probe(
    "all Ray ranks' replies",
    "vllm.v1.executor.ray_executor",
    "RayDistributedExecutor._execute_dag",
    before=_ask_the_last_stage,
    optional=True,
)
PROBES = [_REPLIES, _RAY_GRAPH]
