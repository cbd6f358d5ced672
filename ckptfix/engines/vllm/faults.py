"""Known faults that any family can meet, and that show only after the weights are loaded."""

from ckptfix.engines.rules import Rule, since, stored
from ckptfix.engines.vllm.flags import on_backend
from ckptfix.remedies import by_converting

RULES = (
    Rule(
        "vllm-act-order",
        "engine-cannot-load",
        lambda c: c.traits.act_order,
        "From 0.30, vLLM refuses act-order weights or ignores their g_idx, and then serves wrong numbers.",
        since(30),
        where=stored("group_of_column"),
    ),
    Rule(
        "vllm-channel-scales-need-marlin",
        "engine-fault",
        lambda c: (
            c.dialect == "compressed-tensors"
            and c.integer
            and c.traits.per_channel
            and c.kernel in ("humming", "triton")
        ),
        "Only Marlin takes experts with one scale for each row.",
        here="On {c.kernel}, vLLM stops at start-up.",
        where=stored("scales"),
        fix=by_converting("ckptfix convert regroups them exactly."),
        workaround=on_backend("marlin"),
    ),
    Rule(
        "vllm-quantized-tower",
        "engine-cannot-load",
        lambda c: c.traits.kind == "tower",
        "vLLM builds the vision and sound towers dense.",
        avoided_in_bf16=True,
    ),
)
