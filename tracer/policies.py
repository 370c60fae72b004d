"""The four policies: the one place that says what happens to a bad id."""

from enum import Enum, auto

from tokensan.tracer.records import Action, Name


class Policy(Name):
    DROP = "drop"
    CLAMP = "clamp"
    ASSERT = "assert"
    TRACE = "trace"


class Stake(Enum):
    """What depends on the id, which with the policy decides its fate."""

    ONLY_TOKEN = auto()  # the request has no valid token to go on from
    LATER_TOKEN = auto()  # a valid token precedes it in its sampled row
    DRAFT = auto()  # only the acceptance rate depends on it
    PENALTY = auto()  # it only picks a logit to penalise, and there is none to pick
    CACHE = auto()  # a NaN that no token was sampled from, though it may lie in the KV cache
    POSITION = auto()  # an index into a position table, which no substitute makes right
    RESULT = auto()  # a NaN among the numbers that a request returns: no clamp makes it right
    STATE = auto()  # the weights or the KV that a request is computed from are known to be wrong
    UNOWNED = auto()  # in an engine's step whose requests the adapter has not named
    CALL = auto()  # no adapter knows a request, so there is none to fail
    CALL_POSITION = auto()


# A repair of these leaves the request's tokens as they should be.
HARMLESS = (Stake.DRAFT, Stake.PENALTY, Stake.CACHE)


def action_for(policy: Policy, stake: Stake) -> Action:
    if policy is Policy.TRACE:
        return Action.OBSERVED
    if stake is Stake.CACHE:
        return Action.SUBSTITUTED  # by zeros
    if policy is Policy.ASSERT or stake is Stake.CALL_POSITION:
        return Action.RAISED
    if stake in (Stake.POSITION, Stake.RESULT, Stake.STATE):
        return Action.FAILED
    if stake is Stake.PENALTY:
        return Action.SUBSTITUTED  # a clamp would penalise a token that is not in the prompt
    if policy is Policy.CLAMP:
        return Action.CLAMPED
    return _DROP[stake]


_DROP = {
    Stake.ONLY_TOKEN: Action.FAILED,
    Stake.LATER_TOKEN: Action.DROPPED,
    Stake.DRAFT: Action.SUBSTITUTED,
    Stake.UNOWNED: Action.CLAMPED,
    Stake.CALL: Action.RAISED,
}
