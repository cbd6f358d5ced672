"""The rules that only repeat the table of evidence: what an engine's own code refused, skipped or left unfilled."""

from collections.abc import Callable, Sequence

from ckptfix.engines.deployment import Workaround, spell_release
from ckptfix.engines.layouts import KV_SCALES
from ckptfix.engines.modules import key_pattern
from ckptfix.engines.rules import AT_METHOD, Case, Rule, config_key
from ckptfix.remedies import Remedy, by_converting

_PIECES = ("codes", "scales", "zeros", "global_scale", "input_scale", "input_factors", "bias")


class _FromTable(Rule):
    found_by = "the engine's own code, run on a CPU for each release"

    def _evidence(self, case: Case) -> str:
        return "measured" if case.was_tried else "source"

    def _remedy(self, workaround: Workaround | None, case: Case | None = None) -> Remedy:
        if workaround or case is None or case.loads_from is None:
            return super()._remedy(workaround)
        later = f"{case.deployment.engine_title} {spell_release(case.loads_from)}"
        return by_converting(f"Upgrade to {later}, which loads them, or run:", to=None)


def _skips_only_kv_scales(case: Case) -> bool:
    failed = [layout for layout, outcome in case.outcomes.items() if outcome and not outcome.loads]
    return bool(failed) and failed[0].endswith(KV_SCALES) and not (case.outcome.stops or case.outcome.leaves)


def _skipped_keys(case: Case) -> Sequence[str]:
    keys = [*case.module_class.keys(*_PIECES), *(scale.origin for scale in case.model.kv_scales.values())]
    return [key for key in keys if key_pattern(key) in case.outcome.skips] or case.module_class.keys("codes")


def _refused_keys(case: Case) -> Sequence[str]:
    return case.module_class.keys("codes") if case.experts or case.quantized else AT_METHOD(case)


def _is_a_small_part(case: Case) -> bool:
    """Where the whole model has the refused format, another target keeps it better than bf16 does."""
    is_few = case.traits.kind in ("lm_head", "embedding") or case.algorithm == "MIXED_PRECISION"
    return case.quantized and is_few and not case.experts


def refusals(engine: str, backend_flag: str, on_backend: Callable[[str | None], Workaround]) -> tuple[Rule, ...]:
    """Return one engine's rules."""

    def on_marlin(case: Case) -> Workaround | None:
        return on_backend("marlin") if case.experts and not case.deployment.moe_backend else None

    return (
        _FromTable(
            f"{engine}-layout-refused",
            "engine-cannot-load",
            lambda c: bool(c.outcome.stops) and not c.outcome.skips,
            "{engine} does not load this layout.",
            here="Given a small model with {c.refused_layout}, it stopped with: {c.outcome.stops}.",
            where=_refused_keys,
            workaround=on_marlin,
            avoided_in_bf16=_is_a_small_part,
        ),
        _FromTable(
            f"{engine}-keys-skipped",
            "keys-skipped",
            lambda c: bool(c.outcome.skips) and not _skips_only_kv_scales(c),
            "{engine} has no parameter for some of this layout's keys.",
            here="The layout is {c.refused_layout}.",
            where=_skipped_keys,
            avoided_in_bf16=_is_a_small_part,
        ),
        _FromTable(
            f"{engine}-parameters-unfilled",
            "parameters-unfilled",
            lambda c: bool(c.outcome.leaves),
            "{engine} builds parameters that no key of this layout fills.",
            here="One is {c.outcome.leaves[0]}.",
            where=lambda c: c.module_class.keys(*_PIECES),
            workaround=on_marlin,
            avoided_in_bf16=_is_a_small_part,
        ),
        _FromTable(
            f"{engine}-kv-scales-skipped",
            "keys-skipped",
            _skips_only_kv_scales,
            "This layout has no parameters for KV scales, which matters only with an FP8 KV cache.",
            where=lambda c: list(c.model.kv_scales),
            severity="warning",
        ),
        _FromTable(
            f"{engine}-backend-unfit",
            "engine-cannot-load",
            lambda c: c.outcome.lacks_backend,
            "{engine} cannot run these experts on the MoE backend that was asked for.",
            here="That is {c.deployment.moe_backend}, on {c.deployment.gpu}, for {c.refused_layout}.",
            where=config_key(backend_flag),
            fix=by_converting("Or convert with no backend named:", to=None, moe_backend=None),
            workaround=on_backend(None),
        ),
    )
