"""Compute what a correct server answers, and how far rounding may move it.

That distance depends on the model: on its depth, the size of its logits and how close its routing is. So it is measured
and not assumed, by running copies of the tokens with a server's roundings beside the exact one.
"""

from itertools import accumulate

from ckptfix.context import Progress, Team
from ckptfix.engines.engine import CheckpointTraits
from ckptfix.findings import Refusal, finding
from ckptfix.forward.arithmetic import EXACT, Variant, input_rounding
from ckptfix.forward.outcome import Losses
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.ranges import is_clipped
from ckptfix.forward.runner import Runner, computing
from ckptfix.live.expected import ARITHMETICS, TOP, Expected, Top, distances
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


def _predictions(runner: Runner, losses: Losses, progress: Progress) -> list[list[Top]]:
    """For each variant. The losses are the first's."""
    progress.start("Running the forward pass", runner.total_bytes())
    tops: list[list[Top]] = [[] for _ in runner.arithmetic.variants]
    for variants in runner.run(losses.prompts, progress):
        losses.add(variants[0])
        for own, logits in zip(tops, variants, strict=True):
            if not logits.isfinite().all():
                detail = "The checkpoint's own forward pass gives NaN or infinity, so no server can be right."
                raise Refusal(finding("forward-not-finite", (), detail, fix=by_verifying("Run:", forward=True)))
            values, ids = logits.log_softmax(-1).topk(min(TOP, logits.shape[-1]))
            own += [dict(zip(*pair, strict=True)) for pair in zip(ids.tolist(), values.tolist(), strict=True)]
    # A server gives no prompt log-probabilities for what follows a prompt.
    ends = {end - 1 for end in accumulate(losses.prompts.lengths)}
    return [[top for position, top in enumerate(own) if position not in ends] for own in tops]


def compute_expected(
    model: Model, name: str, prompts: Prompts, device: str, team: Team, progress: Progress
) -> tuple[Expected, Losses]:
    """Compute what a server of `model`, as stored, should answer, and how well its weights predict the prompts."""
    formats = _input_formats(model)
    variants = _variants(model, formats)
    losses = Losses(prompts)
    with computing(team):
        runner = Runner(model, device, team, list(variants.values()), measures_ranges=True)
        predictions = dict(zip(variants, _predictions(runner, losses, progress), strict=True))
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
    exact = predictions["exact"]
    noise = {key: distances(exact, predictions[key]) for key in ARITHMETICS if key in predictions}
    return Expected(name, traits, list(map(list, prompts.ids)), exact, noise, predictions.get("no biases", [])), losses
