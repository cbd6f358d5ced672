"""What every engine needs in order to split a model among ranks, to join its matrices and to run its kernels."""

from collections.abc import Callable

from ckptfix.engines.requirements import NVFP4_GROUP
from ckptfix.engines.rules import PADDABLE, Case, Rule, config_key, size_key, stored

_RANKS = "There are {c.ranks} ranks."


def _undivided(role: str, key: str) -> Callable[[Case], bool]:
    return lambda case: case.traits.role == role and case.number(key) % case.ranks != 0


def _kv_heads_do_not_split(case: Case) -> bool:
    if not case.is_attention:
        return False
    heads = case.number("num_key_value_heads", case.number("num_attention_heads"))
    repeatable = case.loader.repeats_kv_heads and case.ranks % heads == 0
    return heads % case.ranks != 0 and not repeatable


def _mamba_groups_do_not_split(case: Case) -> bool:
    """Ranks can share a single group."""
    groups = case.number("n_groups", 8) if case.traits.role == "in_proj" else 1
    return groups > 1 and groups % case.ranks != 0


def common_rules(engine: str, takes_any_group: Callable[[Case], bool] = lambda case: False) -> tuple[Rule, ...]:
    """Return one engine's rules. `takes_any_group` says that a module's kernel reads NVFP4's group size."""
    counts = (
        ("attention-heads", "attention heads", "num_attention_heads", _undivided("qkv_proj", "num_attention_heads")),
        ("kv-heads", "key and value heads", "num_key_value_heads", _kv_heads_do_not_split),
        ("mamba-heads", "Mamba heads", "mamba_num_heads", _undivided("in_proj", "mamba_num_heads")),
        ("mamba-groups", "Mamba groups", "n_groups", _mamba_groups_do_not_split),
    )
    uneven = (
        Rule(
            f"{engine}-{name}",
            "parallel-impossible",
            when,
            f"The {what} do not divide among the ranks.",
            here=_RANKS,
            where=config_key(key),
        )
        for name, what, key, when in counts
    )
    return (
        *uneven,
        Rule(
            f"{engine}-intermediate-uneven",
            "kernel-size",
            lambda c: c.traits.kind in PADDABLE and c.dialect != "mxfp4" and not c.share_is_multiple_of(1),
            "An intermediate size does not divide among the ranks.",
            here=f"It is {{c.split_size}}. {_RANKS}",
            where=size_key,
        ),
        Rule(
            f"{engine}-fused-formats-differ",
            "engine-cannot-load",
            lambda c: not c.traits.uniform or (c.experts and c.traits.partly_dense),
            "Matrices that {engine} joins into one differ in their format, their group size or their symmetry.",
        ),
        Rule(
            f"{engine}-nvfp4-group-size",
            "engine-cannot-load",
            lambda c: c.format == "nvfp4" and c.group != NVFP4_GROUP and c.outcome.loads and not takes_any_group(c),
            "The NVFP4 kernel assumes groups of 16, and the scales are for another size.",
            where=stored("scales"),
        ),
        Rule(
            f"{engine}-no-bfloat16",
            "engine-cannot-load",
            lambda c: c.is_whole_model and c.deployment.sm < 80,
            "GPUs older than sm_80 have no bfloat16, which these models are served in.",
            where=config_key("--gpu"),
            fix="Serve on an A100 or later.",
        ),
    )
