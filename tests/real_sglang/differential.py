"""Sends seeded waves of requests to a server, and holds its answers to those of stock SGLang.

A wave is one faulty request among neighbours, and then clean requests again. Some share its prompt,
and some join just as it frees its pages. Each wave has a cache salt, so it computes its own KV.
"""

import contextlib
import itertools
import json
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from http.client import HTTPException

from tests.differential import promises
from tests.differential.promises import FAILED, HUNG, LEFT, OK, Broken, Expected, Sample, Served
from tests.real_sglang.differential_rows import CHUNK, FAULTS, FEATURES, PROMPT_LENGTH

_TOLERANCE, _FIRST_TURN = 1e-3, 6
_PATIENCE = 30  # seconds for a wave, which takes about one
_BESIDE_SAMPLING = (
    "stream",
    "return_logprob",
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
)
_OF_THE_TEST = ("name", "fault", "join", "leave", "session", "salt", "rid", "expected")
_LOGPROBS = [
    f"{side}_{kind}_logprobs"
    for side in ("input", "output")
    for kind in ("token", "top", "token_ids")
]
_numbers = map(str, itertools.count())


def server_options(deployment):
    """Prompts take three chunks, and attention reads whole pages, stale slots included."""
    variables = {"CPU_RIG_WHOLE_PAGES": "1", **deployment.variables}
    options = {"chunked_prefill_size": CHUNK, "variables": variables, "max_running_requests": 12}
    return options | deployment.model() | deployment.options


class Stock:
    """What a request gets alone, on a stock server with no further feature."""

    def __init__(self, server):
        self._server, self._answers = server, {}

    def answer(self, asked):
        clean = {name: value for name, value in asked.items() if name not in _OF_THE_TEST}
        if (key := json.dumps(clean, sort_keys=True)) not in self._answers:
            alone = clean | {"name": f"alone{next(_numbers)}", "salt": next(_numbers)}
            self._answers[key], _ = _send(self._server, alone)
            assert self._answers[key].end == OK, asked
        return self._answers[key]


class Differential:
    sharer = "plain"  # the feature of the request that takes the faulty one's prefix

    def __init__(self, deployment, stock, seed=0):
        self.waves = {}
        self.seen = set()  # features of the server that a reply has shown at work
        self._has, self._stock, self._dice = deployment.has | {"any"}, stock, random.Random(seed)
        self._features = [name for name, each in FEATURES.items() if each.needs in self._has]

    def pairs(self, faults=FAULTS):
        """Each fault that the deployment can have, with the features that it meets in this run."""
        in_turn = itertools.cycle(self._dice.sample(self._features, len(self._features)))
        for name, fault in ((name, FAULTS[name]) for name in faults):
            if fault.needs <= self._has:
                known = [each for each in fault.meets if each in self._features]
                fitting = (each for each in in_turn if _can_have(each, fault))
                yield from ((name, feature) for feature in known or [next(fitting)])

    def run(self, server, pairs):
        """The promises that `server` breaks, as its clients see it."""
        broken = []
        if "grammar" in self._features:  # or the first request would wait for it to be compiled
            _send(server, self._asked("first", "grammar", [5], "", max_new_tokens=1))
        for fault, feature in pairs:
            name = f"{fault} x {feature}"
            self.waves[name] = served = self._wave(server, FAULTS[fault], feature)
            broken += promises.harm(name, served, _TOLERANCE)
            if not server.is_alive():
                return [*broken, Broken(1, name, server.log.read_text()[-2500:])]
        if "host" in self._has:
            broken += promises.harm("from the host", self._load_from_the_host(server), _TOLERANCE)
        if not server.is_idle_with_no_leak():
            broken.append(Broken(1, "", server.log.read_text()[-2500:]))
        return broken

    def untruths(self, server):
        return list(promises.untruths(self.waves, server.trace.incidents()))

    def _load_from_the_host(self, server):
        """Asks for a prompt again, once others have pushed it out of the device's pool."""
        first, prompt = next(_numbers), [*range(300, 300 + PROMPT_LENGTH)]
        for salt in [first, *itertools.islice(_numbers, 6), first]:
            yield from self._serve(server, [self._asked("clean", "plain", prompt, salt)])

    def _wave(self, server, fault, feature):
        salt, prompt = next(_numbers), [*range(300, 300 + PROMPT_LENGTH)]
        if "tokens" not in self._has:  # a request for an embedding takes no salt
            prompt[0] = 400 + len(self.waves)
        planted = {"fault": fault.planted, "expected": _expected(fault, feature)}
        faulty = self._asked("faulty", feature, prompt, salt, **planted, **fault.fields)
        others = [each for each in self._features if each != "beams" or feature != "beams"]
        other = self._dice.choice(others)
        other = fault.beside if fault.beside in others else other
        neighbour = self._asked("neighbour", other, prompt[:5], salt)
        if "session" in neighbour:  # it is parked with the faulty request's first tokens
            neighbour["prompt"] = [*prompt[:_FIRST_TURN], 7, 8, 9]
        sessions = [each for each in (faulty, neighbour) if "session" in each]
        for each in sessions:
            self._begin_session(server, each)
        prompt = [*faulty["prompt"]]
        if "last_id" in faulty:
            faulty["prompt"][-1] = faulty.pop("last_id")
        if (stops_at := faulty.pop("stops_at", None)) is not None:
            faulty["stop_token_ids"] = [self._stock.answer(faulty).tokens[stops_at]]
        # The faulty request has steps 1 to 3 for its prompt, and the sharer joins it in the last.
        faulty["join"] = 1
        delay = 3 * faulty.pop("is_alone", False)
        wave = [
            neighbour,
            faulty,
            self._asked("sharer", self.sharer, [*prompt[:36], 9], salt, join=1 + delay),
            *(self._asked("joiner", "plain", [700 + n], salt, join=n + delay) for n in (3, 5, 7)),
        ]
        served = self._serve(server, wave)
        own = served[1].samples[0]
        later = [
            self._asked("later", "plain", tokens, salt)
            for tokens in (prompt + own.tokens + [9] * 5, [*prompt[:16], 9], [700])
        ]
        for each, (reply,) in ((faulty, served[1].samples), (neighbour, served[0].samples)):
            if "session" in each:
                later.append(self._next_turn(each, reply))
        served += self._serve(server, later)
        for each in sessions:
            _close_session(server, each["session"]["id"])
        return served

    def _asked(self, name, feature, prompt, salt, **fields):
        sampling = {"temperature": 0, "max_new_tokens": 4, "return_logprob": True}
        fields = (sampling if "tokens" in self._has else {}) | FEATURES[feature].fields | fields
        return {"name": f"{name}{next(_numbers)}.", "prompt": [*prompt], "salt": salt, **fields}

    def _begin_session(self, server, asked):
        """Makes `asked` a session's second turn. `prompt` stays its whole context."""
        kind = asked["session"]
        _, session = server.post("/open_session", {"capacity_of_str_len": 999, **kind})
        first = self._asked("first", "plain", asked["prompt"][:_FIRST_TURN], asked["salt"])
        first |= {"max_new_tokens": 1, "session": {"id": session, "history": []}}
        history = first["prompt"] + _send(server, first)[0].tokens
        after = None if kind["streaming"] else first["rid"]
        asked["session"] = {"id": session, "history": history, "after": after}
        asked["prompt"][: len(history)] = history

    def _next_turn(self, asked, reply):
        """A session goes on from its last turn that succeeded.

        A client that names a turn which was refused for its ids must be refused for them again.
        """
        session, fields = asked["session"], {}
        names_a_refused_turn = session["after"] and min(asked["prompt"]) < 0
        if reply.end == OK or names_a_refused_turn:
            history = asked["prompt"] + reply.tokens
            session = session | {"history": history, "after": session["after"] and asked["rid"]}
        if names_a_refused_turn:
            fields["expected"] = asked["expected"]
        prompt = [*session["history"], 7, 8]
        return self._asked("turn", "plain", prompt, asked["salt"], session=session, **fields)

    def _serve(self, server, wave):
        with ThreadPoolExecutor(len(wave)) as pool:
            replies = [
                pool.submit(_send, server, asked, f"{len(wave)},{order}")
                for order, asked in enumerate(wave)
            ]
            deadline = time.monotonic() + _PATIENCE
            while wait(replies, timeout=0.2).not_done:
                if server.has_crashed() or time.monotonic() > deadline:
                    server.close()
        served = []
        for asked, (sample, meta) in zip(wave, (each.result() for each in replies), strict=True):
            fault = asked.get("expected")
            is_refused = fault and {"caller_supplied", "parameter_overflow"} & set(fault.causes)
            right = Sample(FAILED, [], []) if is_refused else self._stock.answer(asked)
            served.append(Served(asked["name"], [sample], [right], fault))
            if asked["name"].startswith("clean") and (meta.get("cached_tokens_details") or {}).get(
                "host"
            ):
                self.seen.add("host")
            if meta.get("num_retractions") and asked["name"].startswith("joiner"):
                self.seen.add("retraction")
            if meta.get("spec_verify_ct"):
                self.seen.add("drafts")
            if meta.get("cached_tokens") and asked["name"].startswith(("sharer", "later")):
                self.seen.add("radix cache")
        return served


def _can_have(feature, fault):
    """Scores have no output, and beams are not picked by the sampler."""
    return feature not in ("scoring", "beams") or fault.in_prompt


def _expected(fault, feature) -> Expected:
    if feature != "beams":
        return fault.expected
    outcomes = fault.expected.outcomes  # SGLang cannot resume a beam search
    failing = tuple("request_failed" if each == "recovered" else each for each in outcomes)
    return replace(fault.expected, outcomes=failing)


def _close_session(server, session):
    with contextlib.suppress(OSError), server._open("/close_session", {"session_id": session}):
        pass


def _send(server, asked, place=None):
    """Gives a reply as a sample, and its `meta_info`."""
    rid = "@".join(filter(None, [asked["name"], asked.get("fault")]))
    if place:
        rid += f"@wave,{place},{asked.get('join', 0)}" + f",{asked.get('leave')}" * (
            "leave" in asked
        )
    asked["rid"] = rid
    body = {"rid": rid, "input_ids": asked["prompt"], "extra_key": asked["salt"]}
    body |= {name: asked[name] for name in _BESIDE_SAMPLING if name in asked}
    others = (*_BESIDE_SAMPLING, *_OF_THE_TEST, "prompt")
    body["sampling_params"] = {name: value for name, value in asked.items() if name not in others}
    if session := asked.get("session"):
        body["input_ids"] = asked["prompt"][len(session["history"]) :]
        body["session_params"] = {"id": session["id"], "rid": session.get("after")}
    try:
        with server._open("/generate" if "temperature" in asked else "/encode", body) as response:
            lines = [line.removeprefix(b"data: ") for line in response if b"{" in line]
        chunks = [json.loads(line) for line in lines] or [{}]
        return _sample(response.status, chunks), chunks[-1].get("meta_info", {})
    except (OSError, HTTPException):
        return Sample(HUNG, [], []), {}


def _sample(status, chunks):
    tokens = max((each.get("output_ids", []) for each in chunks), key=len)
    meta = chunks[-1].get("meta_info", {})
    finish = meta.get("finish_reason") or {}
    if status == 200 and not (finish or "embedding" in chunks[-1] or "error" in chunks[-1]):
        return Sample(HUNG, tokens, [])
    if status != 200 or "error" in chunks[-1] or finish.get("status_code"):
        return Sample(FAILED, tokens, [])
    numbers = [*chunks[-1].get("embedding", ())]
    for name in _LOGPROBS:
        rows = (meta.get(name) or [])[name.startswith("input") :]  # the first token has none
        if name == "output_token_logprobs":  # a score gets one too if its batch samples
            rows = rows[: len(tokens)]
        numbers += [each for row in rows for each in _logprobs(row)]
    numbers += [each["meta_info"]["sequence_score"] for each in meta.get("beam_results", ())]
    numbers = [math.nan if each is None else each for each in numbers]
    return Sample(LEFT if finish.get("type") == "abort" else OK, tokens, numbers)


def _logprobs(row):
    return [entry[0] for entry in ([row] if row and not isinstance(row[0], list) else row or ())]
