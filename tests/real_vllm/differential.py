"""Sends seeded waves of requests to an engine, and holds its answers to those of stock vLLM.

A wave is one faulty request among neighbours, and then clean requests again. Some share its prompt,
and some join just as it frees its blocks. Each wave has a cache salt, so it computes its own KV.
"""

import itertools
import json
import math
import random

from tests.differential import promises
from tests.differential.promises import FAILED, HUNG, LEFT, OK, Broken, Sample, Served
from tests.real_vllm.differential_rows import FAULTS, FEATURES
from tests.real_vllm.engines import EngineDied
from tests.real_vllm.other_checkpoints import IMAGE_MARKER
from tests.real_vllm.traffic import request

_ENDS = {"length": OK, "stop": OK, "error": FAILED, "abort": LEFT, None: HUNG}
_NOT_OF_THE_ANSWER = ("request_id", "cache_salt", "join_at", "abort_at", "vllm_xargs")
_UNLIKELY = -11  # a logprob that an honest sampler hardly ever draws. Id 0 has about -14
_salts = map(str, itertools.count())


def engine_options(deployment):
    """Prompts take several chunks, and attention reads whole pages, stale slots included."""
    sizes = {"max_model_len": deployment.prompt_length + 34, "max_num_batched_tokens": 32}
    environment = {"CPU_RIG_WHOLE_PAGES": "1", **deployment.environment}
    return {**sizes, "disable_log_stats": False, "environment": environment, **deployment.options()}


class Differential:
    def __init__(self, deployment, stock, seed=0):
        self.waves = {}
        self._deployment, self._stock, self._dice = deployment, stock, random.Random(seed)
        self._answers = {}
        self._features = {"plain": {}}
        if "tokens" in deployment.has:
            self._features = {
                name: fields
                for name, fields in (FEATURES | deployment.features()).items()
                if deployment.takes_seeds or "seed" not in fields
            }

    def pairs(self, faults=FAULTS):
        """Each fault that the deployment can have, with the features that it meets in this run."""
        names = self._dice.sample(list(self._features), len(self._features))
        in_turn = itertools.cycle(names)
        for name in faults:
            if FAULTS[name].needs <= self._deployment.has:
                known = [each for each in FAULTS[name].meets if each in self._features]
                yield from ((name, feature) for feature in known or [next(in_turn)])

    def run(self, engine, pairs):
        """The promises that `engine` breaks, as its clients see it."""
        broken = []
        for fault, feature in pairs:
            name = f"{fault} x {feature}"
            try:
                served = self.waves[name] = self._wave(engine, FAULTS[fault], feature)
            except EngineDied as death:
                return [*broken, Broken(1, name, str(death)[-1500:])]
            broken += promises.harm(name, served, self._deployment.tolerance)
        return broken

    def untruths(self, engine):
        return list(promises.untruths(self.waves, engine.trace.incidents()))

    def clean_traffic(self, engine):
        """Serves long requests side by side. Gives the tokens that one then takes from a cache."""
        salt = next(_salts)
        bodies = [self._request("clean", "plain", salt, first_id=n) for n in (300, 400, 500)]
        served = self._serve(engine, bodies)
        assert not [*promises.harm("clean", served, self._deployment.tolerance)]
        return self._cached_tokens(engine, self._request("clean", "plain", salt, first_id=500))

    def _cached_tokens(self, engine, body):
        if "offloading" in self._deployment.has:
            assert engine.call("forget_prefixes")
        return engine.run(body)[0].cached_tokens

    def _wave(self, engine, fault, feature):
        salt, other = next(_salts), self._dice.choice(list(self._features))
        faulty = self._request("faulty", feature, salt, **fault.fields)
        twin = {key: faulty[key] for key in ("lora", "image") if key in faulty}
        if fault.stops:
            faulty["stop_token_ids"] = [self._alone(faulty)[0].tokens[fault.at]]
        if fault.kind:
            length = self._deployment.prompt_length
            at = fault.at if fault.in_prompt is None else fault.in_prompt - length
            planted = {"fault": fault.kind, "fault_value": fault.value, "fault_at": at}
            planted |= {"fault_once": fault.once}
            faulty["vllm_xargs"] = planted | ({"fault_rank": fault.rank} if fault.rank else {})
        chunks = math.ceil((self._deployment.prompt_length + 5) / 32)
        joins = range(2, 4) if "abort_at" in faulty else range(chunks + 2, chunks + 5)
        bodies = [
            self._request("neighbour", other, salt, first_id=600, length=5),
            faulty,
            self._request("sharer", "plain", salt, **twin),
            *(
                self._request("joiner", "plain", salt, 700, 3, join_at=n, max_tokens=1)
                for n in joins
            ),
        ]
        served = self._serve(engine, bodies, {faulty["request_id"]: fault.expected})
        later = [self._request("later", "plain", salt, **twin)]
        for first_id, length in ((300, 18), (700, 3)):  # one shares only the first block
            later.append(self._request("later", "plain", salt, first_id, length, max_tokens=1))
        return served + self._serve(engine, later)

    def _request(self, name, feature, salt, first_id=300, length=None, **fields):
        fields = {**self._features[feature], **fields}
        ids = [*range(first_id, first_id + (length or self._deployment.prompt_length))]
        if "no salts" in self._deployment.has:  # so that each wave still computes its own KV
            ids[:2] = (20 + each for each in divmod(int(salt), 250))
        prompt = [IMAGE_MARKER, *ids] if "image" in fields else ids
        if "tokens" in self._deployment.has:
            fields = {"temperature": 0, "max_tokens": 4, "logprobs": 0, **fields}
        return request(name, prompt, cache_salt=salt, **fields)

    def _serve(self, engine, bodies, faults=None):
        served = []
        for body, samples in zip(bodies, _samples(engine, bodies), strict=True):
            name, right = body["request_id"], self._right(body, samples)
            served.append(Served(name, samples, right, (faults or {}).get(name)))
        return served

    def _right(self, body, samples):
        if body.get("temperature") and "drafts" in self._deployment.has:
            return [self._rescored(body, sample) for sample in samples]
        return self._alone(body)

    def _alone(self, body):
        clean = {key: value for key, value in body.items() if key not in _NOT_OF_THE_ANSWER}
        key = json.dumps(clean, sort_keys=True)
        if key not in self._answers:
            alone = clean | {"request_id": "alone", "cache_salt": next(_salts)}
            (self._answers[key],) = _samples(self._stock, [alone])
        return self._answers[key]

    def _rescored(self, body, sample):
        """With drafts a seed does not fix the tokens. So stock vLLM scores those that came."""
        scoring = {"prompt": body["prompt"] + sample.tokens, "prompt_logprobs": 0}
        (scored,) = self._alone(scoring | {"temperature": 0, "max_tokens": 1})
        logprobs = scored.numbers[len(body["prompt"]) - 1 :]
        likely = [token for token, logprob in zip(sample.tokens, logprobs) if logprob > _UNLIKELY]  # noqa: B905
        return Sample(OK, likely, logprobs)


def _samples(engine, bodies):
    replies = engine.run(*bodies, step_limit=150)
    for reply in replies:
        yield [_sample(each) for each in (reply if isinstance(reply, list) else [reply])]


def _sample(reply):
    rows = zip(reply.token_ids, reply.logprobs, strict=False)
    logprobs = [row.get(token, math.nan) for token, row in rows]
    numbers = [*reply.prompt_logprobs, *logprobs, *reply.embedding]
    return Sample(_ENDS[reply.finish_reason], reply.token_ids, numbers)
