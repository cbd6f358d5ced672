"""Whether a server's predictions are as near to the expected ones as its roundings allow.

A near tie in a router falls either way in a correct server, and moves that position a long way. So no single position
is judged: only the median, a high quantile, and the median of each stretch of a prompt.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from ckptfix.codes.behaviour import RUN_A_TRIAL
from ckptfix.codes.entry import CALIBRATE_INPUTS
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Finding, errors, finding
from ckptfix.live.expected import Expected, Top, distances, likeliest, quantile
from ckptfix.remedies import Remedy
from ckptfix.reports.behaviour import ServerAgreement

# How many times the imitated noise a correct server may show. docs/limits.md has the measurements.
_MARGINS = {"bf16": 3.0, "fp8": 2.0, "fp4": 2.0}
_LEAST_LIMIT = 0.01
# The server's quantile is held to a higher one of the noise, so that a few more flips than were imitated do no harm.
_TAIL, _TAIL_OF_NOISE = 0.85, 0.95
_STRETCH = 24
_RUN = 8
_STRETCH_OF_NOISE = 0.9
_DEPTH_OF_NOISE = 0.75
# Few positions are asked for each of these, so most of them must be off to count.
_DECODE_QUANTILE = _DEPTH_QUANTILE = 0.25
# Noise, as a share of the distance to garbage.
_INSENSITIVE, _INCONCLUSIVE = 0.2, 0.7
# Servers without biases gave 0.02 and, through 24 layers, 0.52. Right ones gave more than 2.
_FAR_BETTER = 0.7
_FLAT = 1e-3


@dataclass(frozen=True)
class Setup:
    """What is known of the server's kernels."""

    deployment: Deployment
    gpu_is_known: bool
    fp8_cache: bool


def _stretches(expected: Expected) -> Iterator[slice]:
    """Each prompt's positions, cut from its end: a fault in a window or a chunk shows only late in a prompt."""
    counts = [len(prompt) - 1 for prompt in expected.prompts]
    for end, count in zip(accumulate(counts), counts, strict=True):
        yield from (slice(stop - _STRETCH, stop) for stop in range(end, end - count + _STRETCH - 1, -_STRETCH))


def _unrelated(expected: Expected) -> float:
    """The distance between the predictions for positions that have nothing to do with each other: that of garbage."""
    return quantile(distances(expected.predictions, expected.predictions[::-1]), 0.5)


def _limit_for(noise: float, expected: Expected, arithmetic: str) -> float:
    """Distances level off at that of garbage, so a limit never goes more than half of the way there."""
    return max(min(_MARGINS[arithmetic] * noise, (noise + _unrelated(expected)) / 2), noise, _LEAST_LIMIT)


def _limit(expected: Expected, arithmetic: str, share: float) -> float:
    return _limit_for(quantile(expected.noise[arithmetic], share), expected, arithmetic)


def _check_power(expected: Expected, arithmetic: str, where: str) -> list[Finding]:
    """Whether rounding leaves enough of this model's predictions to judge a server by."""
    noise = quantile(expected.noise[arithmetic], 0.5)
    unrelated = _unrelated(expected)
    detail = (
        f"{arithmetic} rounding alone moves this model's log-probabilities by {noise:.3g} nats, "
        f"and garbage would be {unrelated:.3g} away."
    )
    if noise >= _INCONCLUSIVE * unrelated:
        return [finding("probe-inconclusive", where, detail)]
    return [finding("probe-insensitive", where, detail)] if noise > _INSENSITIVE * unrelated else []


def _agreement(expected: Expected, served: list[Top], arithmetic: str) -> ServerAgreement:
    wanted = expected.predictions
    found = distances(served, wanted)
    same = [likeliest(ours) == likeliest(theirs) for ours, theirs in zip(served, wanted, strict=True)]
    return ServerAgreement(
        arithmetic,
        median_distance=quantile(found, 0.5),
        median_limit=_limit(expected, arithmetic, 0.5),
        tail_distance=quantile(found, _TAIL),
        tail_limit=_limit(expected, arithmetic, _TAIL_OF_NOISE),
        stretch_distance=max((quantile(found[cut], 0.5) for cut in _stretches(expected)), default=0.0),
        stretch_limit=_limit(expected, arithmetic, _STRETCH_OF_NOISE),
        top1_agreement=sum(same) / len(same),
    )


def _excess(agreement: ServerAgreement) -> str | None:
    """In words, the first figure that is over its limit."""
    for words, found, limit in (
        ("At half of the positions", agreement.median_distance, agreement.median_limit),
        (f"At {1 - _TAIL:.0%} of the positions", agreement.tail_distance, agreement.tail_limit),
        ("Over a stretch of a prompt", agreement.stretch_distance, agreement.stretch_limit),
    ):
        if found > limit:
            return (
                f"{words}, the server's log-probabilities are {found:.3g} nats or more from those of the checkpoint's "
                f"weights; {agreement.arithmetic} rounding explains {limit:.3g}."
            )
    return None


def _arithmetics(expected: Expected, setup: Setup) -> tuple[str, str | None]:
    """The roundings that the server is known to make, and those that it makes if its GPU is a Blackwell."""
    traits, deployment = expected.traits, setup.deployment
    usual = "fp8" if setup.fp8_cache or traits.fp8_cache or traits.fp8_inputs else "bf16"
    is_weight_only = deployment.moe_backend in ("marlin", "humming") and not traits.fp4_linears
    if "fp4" not in expected.noise or is_weight_only:
        return usual, None
    if deployment.moe_backend == "emulation" or (setup.gpu_is_known and "nvfp4" in deployment.input_formats):
        return "fp4", None
    return usual, None if setup.gpu_is_known else "fp4"


def _first_wrong(expected: Expected, served: list[Top], agreement: ServerAgreement) -> tuple[int, int] | None:
    """Return the prompt and the earliest position from which most of a few are off, as one alone may be a near tie."""
    is_off = iter(found > agreement.median_limit for found in distances(served, expected.predictions))
    starts = []
    for number, prompt in enumerate(expected.prompts, 1):
        own = list(islice(is_off, len(prompt) - 1))
        runs = (at for at in range(len(own)) if own[at] and sum(own[at : at + _RUN]) > _RUN * 2 / 3)
        starts += [(position, number) for position in islice(runs, 1)]
    return min(starts)[::-1] if starts else None


def _clipping(expected: Expected, setup: Setup) -> tuple[str, Remedy | None]:
    """Name an input scale that the forward pass found too small, if this server's kernels may read it."""
    traits, deployment = expected.traits, setup.deployment
    may_round_to_fp4 = "nvfp4" in deployment.input_formats or not setup.gpu_is_known
    if traits.worst_input_scale and (may_round_to_fp4 or traits.fp8_inputs or deployment.moe_backend == "emulation"):
        cause = f" Likely cause: {traits.worst_input_scale} is too small, so a kernel that quantizes activations clips."
        return cause, CALIBRATE_INPUTS
    return "", None


def _commonest(predictions: list[Top]) -> tuple[int, float]:
    token, count = Counter(map(likeliest, predictions)).most_common(1)[0]
    return token, count / len(predictions)


def _spread(predictions: list[Top]) -> float:
    return quantile([max(top.values()) - min(top.values()) for top in predictions], 0.5)


def _symptom(expected: Expected, served: list[Top]) -> tuple[str, str] | None:
    """The code and the words for output that is plainly broken, whatever the distances."""
    if _spread(served) < _FLAT * _spread(expected.predictions):
        return "server-uniform", "The server finds every token equally likely."
    token, share = _commonest(served)
    if share > 0.9 and _commonest(expected.predictions)[1] < 0.5:
        return "server-repeats-token", f"The server predicts token {token} at {share:.0%} of the positions."
    return None


def judge(expected: Expected, served: list[Top], setup: Setup, url: str) -> tuple[ServerAgreement, list[Finding]]:
    """Compare the server's predictions for the prompts with the expected ones."""
    known, possible = _arithmetics(expected, setup)
    agreement = _agreement(expected, served, known)
    cause, fix = _clipping(expected, setup)

    def wrong(code: str, detail: str, remedy: Remedy | None = fix) -> tuple[ServerAgreement, list[Finding]]:
        first = _first_wrong(expected, served, agreement)
        where = f" The first wrong position is {first[1]}, in prompt {first[0]}." if first else ""
        located = replace(agreement, first_wrong_position=first[1] if first else None)
        return located, [finding(code, url, detail + where + cause, fix=remedy)]

    if symptom := _symptom(expected, served):
        return wrong(*symptom)
    unbiased = expected.without_expert_biases
    if unbiased and quantile(distances(served, unbiased), 0.5) < _FAR_BETTER * agreement.median_distance:
        # This needs no limit, so it holds where the allowance for quantized activations is wider than the fault.
        return wrong(
            "server-differs", "The server's log-probabilities are those of the model without its expert biases."
        )
    excess = _excess(agreement)
    power = _check_power(expected, known, url)
    if excess is None or errors(power):
        return agreement, power
    if possible and not _excess(_agreement(expected, served, possible)):
        detail = f"{excess} Rounding activations to FP4, as Blackwell's kernels do, would explain it."
        return agreement, [finding("server-gpu-unknown", url, detail)]
    if known == "bf16" and not _excess(_agreement(expected, served, "fp8")):
        first = "If the server runs with --kv-cache-dtype fp8, pass that to the probe too. Otherwise:"
        return wrong(
            "server-differs", f"{excess} An FP8 KV cache would explain that much.", (fix or RUN_A_TRIAL).after(first)
        )
    return wrong("server-differs", excess)


def judge_long_prompt(
    expected: Expected, agreement: ServerAgreement, served: list[Top], url: str
) -> tuple[ServerAgreement, list[Finding]]:
    """Compare the server's predictions at each depth of the long prompt, as far as it has given any."""
    long = expected.long_prompt
    assert long is not None
    arithmetic = agreement.arithmetic
    noise = max(quantile(own.noise[arithmetic], _DEPTH_OF_NOISE) for own in (long, expected))
    limit = _limit_for(noise, expected, arithmetic)
    found = iter(distances(served, long.predictions[: len(served)]))
    right_up_to = max(map(len, expected.prompts))
    for lengths in long.lengths:
        if not (own := list(islice(found, len(lengths)))):
            break
        distance = quantile(own, _DEPTH_QUANTILE)
        worst = max(distance, agreement.long_distance or 0.0)
        agreement = replace(agreement, long_distance=worst, long_limit=limit, longest_prompt=lengths[-1])
        if distance > limit:
            detail = (
                f"The server is right up to position {right_up_to:,}. At position {lengths[0]:,} of a long prompt, its "
                f"log-probabilities are {distance:.3g} nats from those of the weights; rounding explains {limit:.3g}."
            )
            return replace(agreement, first_wrong_position=lengths[0]), [finding("server-differs", url, detail)]
        right_up_to = lengths[-1]
    return agreement, []


def judge_decoding(
    expected: Expected, agreement: ServerAgreement, generated: list[Top], read: list[Top], url: str
) -> tuple[ServerAgreement, list[Finding]]:
    """Compare generating with reading. Greedy text often loops on a near tie, so most steps must be off to count."""
    found = quantile(distances(generated, read), _DECODE_QUANTILE)
    limit = _limit(expected, agreement.arithmetic, _STRETCH_OF_NOISE)
    detail = (
        f"At most steps of generating, the server's log-probabilities are {found:.3g} nats or more from its own for "
        f"the same tokens as a prompt; rounding explains {limit:.3g}."
    )
    findings = [finding("server-decode-differs", url, detail)] if found > limit else []
    return replace(agreement, decode_distance=found, decode_limit=limit), findings
