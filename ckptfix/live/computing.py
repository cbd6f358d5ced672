"""Compute what a correct server answers, and how far rounding may move it.

That distance depends on the model: on its depth, the size of its logits and how close its routing is. So it is measured
and not assumed, by running copies of the tokens with a server's roundings beside the exact one.
"""

from dataclasses import replace
from itertools import accumulate
from typing import Any

from ckptfix.context import Progress, Team
from ckptfix.findings import CkptfixError, Refusal, finding
from ckptfix.forward.arithmetic import EXACT, Variant, input_rounding
from ckptfix.forward.outcome import Losses
from ckptfix.forward.prompts import Prompts, long_prompt, longest_prompt
from ckptfix.forward.ranges import is_clipped
from ckptfix.forward.runner import Runner, computing
from ckptfix.live.expected import ARITHMETICS, TOP, CheckpointTraits, Expected, LongPrompt, Top, distances
from ckptfix.models.model import WEIGHT_ONLY_DIALECTS, Model
from ckptfix.remedies import by_verifying


def _input_formats(model: Model, with_experts: bool = True) -> set[str]:
    """The formats to which some kernel would round activations."""
    if model.dialect in WEIGHT_ONLY_DIALECTS:
        return set()
    slots = [slot for slot in model.slots() if not slot.is_mtp and (with_experts or slot.expert is None)]
    return {rounding for slot in slots if (rounding := input_rounding(model.matrices[slot.name]))}


def _variants(model: Model, formats: set[str]) -> dict[str, Variant]:
    fp8 = Variant(bf16=True, fp8_cache=True, quantized_inputs=tuple(formats & {"fp8"}))
    variants = {"exact": EXACT, "bf16": Variant(bf16=True), "fp8": fp8}
    if "nvfp4" in formats:
        variants["fp4"] = fp8._replace(quantized_inputs=tuple(formats))
    if model.architecture.family.has_expert_biases:
        variants["no biases"] = Variant(expert_biases=False)
    return variants


def _add_likeliest(tops: list[list[Top]], variants: Any) -> None:
    for own, logits in zip(tops, variants, strict=True):
        if not logits.isfinite().all():
            detail = "The checkpoint's own forward pass gives NaN or infinity, so no server can be right."
            raise Refusal(finding("forward-not-finite", (), detail, fix=by_verifying("Run:", forward=True)))
        values, ids = logits.log_softmax(-1).topk(min(TOP, logits.shape[-1]))
        own += [dict(zip(*pair, strict=True)) for pair in zip(ids.tolist(), values.tolist(), strict=True)]


def _noise(predictions: dict[str, list[Top]]) -> dict[str, list[float]]:
    return {key: distances(predictions["exact"], predictions[key]) for key in ARITHMETICS if key in predictions}


def _predictions(
    runner: Runner, losses: Losses, long: list[int], lengths: list[int], progress: Progress
) -> list[list[Top]]:
    """For each variant: those for the prompts, and then those for the long prompt's beginnings of these lengths."""
    progress.start("Running the forward pass", runner.total_bytes())
    prompts = losses.prompts
    total = sum(prompts.lengths)
    tops: list[list[Top]] = [[] for _ in runner.arithmetic.variants]
    with runner.running(replace(prompts, ids=(*prompts.ids, *[tuple(long)] * bool(long)))) as hidden:
        for _ in runner.steps(hidden, progress):
            pass
        states = runner.last_states()
        for variants in runner.logits(states[:, :total]):
            losses.add(variants[0])
            _add_likeliest(tops, variants)
        for variants in runner.logits(states[:, [total + length - 1 for length in lengths]]) if long else ():
            _add_likeliest(tops, variants)
    # A server gives no prompt log-probabilities for what follows a prompt.
    ends = {end - 1 for end in accumulate(losses.prompts.lengths)}
    return [[top for position, top in enumerate(own) if position not in ends] for own in tops]


def compute_expected(
    model: Model, name: str, prompts: Prompts, device: str, team: Team, progress: Progress
) -> tuple[Expected, Losses]:
    """Compute what a server of `model`, as stored, should answer, and how well its weights predict the prompts."""
    if prompts.origin != "file":
        try:
            return _expected(model, name, prompts, longest_prompt(model.architecture), device, team, progress)
        except CkptfixError as error:
            # transformers may need too much memory for the long prompt, which must not cost the rest of the probe.
            if error.findings[0].code != "forward-failed":
                raise
    return _expected(model, name, prompts, 0, device, team, progress)


def _expected(
    model: Model, name: str, prompts: Prompts, longest: int, device: str, team: Team, progress: Progress
) -> tuple[Expected, Losses]:
    formats = _input_formats(model)
    variants = _variants(model, formats)
    losses = Losses(prompts)
    ids, groups = long_prompt(prompts, longest)
    lengths = [length for group in groups for length in group]
    with computing(team):
        runner = Runner(model, device, team, list(variants.values()), measures_ranges=True)
        tops = dict(zip(variants, _predictions(runner, losses, ids, lengths, progress), strict=True))
    count = len(tops["exact"]) - len(lengths)
    near = {key: own[:count] for key, own in tops.items()}
    far = {key: own[count:] for key, own in tops.items()}
    ranges = [item for item in runner.ranges() if not item.is_cache] if formats else []
    clipped = sorted(filter(is_clipped, ranges), key=lambda item: -item.clipped_energy / item.energy)
    traits = CheckpointTraits(
        family=model.architecture.family.name,
        dialect=model.dialect,
        expert_format=next((matrix.format.name for matrix in model.served_experts() if not matrix.is_dense), "dense"),
        hidden_size=runner.width,
        fp8_inputs="fp8" in formats,
        fp4_linears="nvfp4" in _input_formats(model, with_experts=False),
        fp8_cache=model.kv_cache == "fp8",
        worst_input_scale=clipped[0].scales[0] if clipped else "",
    )
    long = LongPrompt(ids, groups, far["exact"], _noise(far)) if ids else None
    short = list(map(list, prompts.ids))
    return Expected(name, traits, short, near["exact"], _noise(near), near.get("no biases", []), long), losses
