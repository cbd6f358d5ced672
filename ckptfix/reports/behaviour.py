"""The figures of a forward pass, and of a probe of a live server."""

from dataclasses import dataclass

from ckptfix.units import format_bytes

_BEST_FEW = 5
UNDECIDED = "the server's numbers: the probe could not tell whether they are right"


@dataclass(frozen=True)
class LayerBehaviour:
    """One branch of a layer, given the same input as the reference's, so that earlier errors do not count."""

    name: str
    kind: str
    """`attention`, `mamba`, `mlp`, `moe` or `head`."""
    added_error: float
    """The median over tokens of the relative error of what it adds to the hidden state."""
    limit: float
    """The largest `added_error` that the formats on both sides explain."""
    settings_error: float | None
    """The error against its own weights, unpadded and under the reference's settings; None if that is the same."""
    routing_agreement: float | None
    """The share of the chosen experts that both sides choose."""
    drift: float
    """The median relative error of the hidden state after it, when each model runs on its own states."""
    ok: bool


@dataclass(frozen=True)
class LogitAgreement:
    """How near the checkpoint's logits are to the reference's."""

    kl: float
    """The mean over tokens of KL(reference, checkpoint), in nats."""
    cosine: float
    """The median over tokens, of centred logits."""
    top1_agreement: float
    kl_standard_error: float = 0.0
    kl_p99: float = 0.0
    """The KL that 99% of the tokens are within."""
    kl_max: float = 0.0


@dataclass(frozen=True)
class RankedGroup:
    """What one group of modules costs, with its inputs rounded as the deployment rounds them."""

    name: str
    kind: str
    error: float
    """The relative error of its outputs."""
    share: float
    """Its part of the KL."""
    pattern: str
    """What `convert --restore` takes."""
    kl_recovered: float
    """By how many nats the mean KL would fall with the reference's weights here."""
    bytes_added: int
    modelopt: tuple[str, ...]
    """The patterns that keep it out of ModelOpt's quantization."""
    llm_compressor: str
    """The same for llm-compressor's `ignore`."""


@dataclass(frozen=True)
class InputRange:
    """One projection's inputs against their scale (for experts, in all of a layer's), or its keys or values."""

    name: str
    largest: float
    allowed: float
    clipping_error: float
    """The relative error of the inputs from clipping alone."""
    error: float
    """From clipping and rounding together."""


@dataclass(frozen=True)
class ForwardSummary:
    """What the forward pass measured."""

    device: str
    prompts: str
    """`built-in`, `seeded` or `file`."""
    tokens: int
    layers: tuple[LayerBehaviour, ...]
    """In order. Empty with no reference."""
    first_wrong: str | None
    logits: LogitAgreement | None
    input_ranges: tuple[InputRange, ...]
    """The most clipped first."""
    kv_ranges: tuple[InputRange, ...] = ()
    """The same for the keys and values in an FP8 cache."""
    chat_format: bool = False
    """Whether the chat template was applied. Only the answers are then scored."""
    quantized: tuple[str, ...] = ()
    """What the deployment rounds besides the weights, and the figures count: `activations`, `kv_cache`."""
    perplexity: float | None = None
    """None on seeded token ids."""
    reference_perplexity: float | None = None
    ranking: tuple[RankedGroup, ...] = ()
    """The groups of modules by the KL that bf16 would recover for each byte added, the best first."""


@dataclass(frozen=True, kw_only=True)
class Recalibration:
    """The KL is what rounding the inputs and the cache adds to the same weights, on tokens held out."""

    prompts: str
    tokens: int
    test_tokens: int
    kl_before: float | None
    """None where the source had no usable scale."""
    kl_after: float

    def describe(self) -> str:
        """Say in a sentence what was measured."""
        before = "" if self.kl_before is None else f", and {self.kl_before:.3g} with the old"
        return (
            f"On {self.tokens:,} tokens ({self.prompts}). On {self.test_tokens:,} others, rounding with the new scales "
            f"adds a KL of {self.kl_after:.3g}{before}"
        )


@dataclass(frozen=True, kw_only=True)
class Restoration:
    """The mean KL from the reference, and the size of the weights, of the source and of the output."""

    prompts: str
    tokens: int
    kl_before: float
    kl_after: float
    bytes_before: int
    bytes_after: int

    def describe(self) -> str:
        """Say in a sentence what was measured."""
        sizes = f"{format_bytes(self.bytes_before)} to {format_bytes(self.bytes_after)}"
        return (
            f"The KL goes from {self.kl_before:.3g} to {self.kl_after:.3g}, on {self.tokens:,} tokens "
            f"({self.prompts}), and the weights from {sizes}"
        )


@dataclass(frozen=True)
class ServerAgreement:
    """A distance is the root mean square difference, in nats, of the likeliest tokens' log-probabilities."""

    arithmetic: str
    """The roundings that the limits allow for: `bf16`, `fp8` or `fp4`."""
    median_distance: float
    median_limit: float
    tail_distance: float
    """The distance that 85% of the positions are within."""
    tail_limit: float
    stretch_distance: float
    """The largest median over any stretch of a prompt."""
    stretch_limit: float
    top1_agreement: float
    decode_distance: float | None = None
    """Between the server's generating some tokens and its reading them as a prompt."""
    decode_limit: float | None = None
    long_distance: float | None = None
    """The largest at any depth of the long prompt."""
    long_limit: float | None = None
    longest_prompt: int | None = None
    """How far into the long prompt the server was asked."""
    first_wrong_position: int | None = None

    def figures(self) -> list[tuple[str, float, float]]:
        """Return each distance that was measured, with its name and its limit."""
        figures = (
            ("median", self.median_distance, self.median_limit),
            ("85th percentile", self.tail_distance, self.tail_limit),
            ("worst stretch", self.stretch_distance, self.stretch_limit),
            ("generating", self.decode_distance, self.decode_limit),
            ("long prompt", self.long_distance, self.long_limit),
        )
        return [(name, found, limit) for name, found, limit in figures if found is not None and limit is not None]


FORWARD_HEADINGS = ("layer", "part", "adds", "limit", "settings", "routing", "drift")


def forward_row(layer: LayerBehaviour) -> list[str]:
    """Return the cells under FORWARD_HEADINGS, for the terminal and the HTML page."""
    number = next((word for word in layer.name.split(".") if word.isdigit()), "-")
    figures = (layer.added_error, layer.limit, layer.settings_error, layer.routing_agreement, layer.drift)
    return [number, layer.kind, *("-" if figure is None else f"{figure:.1%}" for figure in figures)]


RANKING_HEADINGS = ("pattern", "KL recovered", "share", "bytes added")


def ranking_row(group: RankedGroup) -> list[str]:
    """Return the cells for one group of the ranking."""
    return [group.pattern, f"{group.kl_recovered:.2g}", f"{group.share:.1%}", format_bytes(group.bytes_added)]


def best_value(forward: ForwardSummary) -> list[RankedGroup]:
    """Return the first few groups of the ranking that would recover anything."""
    return [group for group in forward.ranking[:_BEST_FEW] if group.kl_recovered > 0]


def exclusions(groups: list[RankedGroup]) -> dict[str, list[str]]:
    """Return, for each quantizer, the patterns that keep these groups in bf16."""
    return {
        "ModelOpt, to disable": [pattern for group in groups for pattern in group.modelopt],
        "llm-compressor, to ignore": [group.llm_compressor for group in groups],
    }


def describe_tokens(forward: ForwardSummary) -> str:
    """Say which tokens the pass ran on."""
    return f"{forward.tokens:,} tokens ({forward.prompts}{', with the chat template' if forward.chat_format else ''})"


def _describe_room(worst: InputRange) -> str:
    return (
        f"{worst.name} has least room: {worst.largest / worst.allowed:.3g} times what its scale allows, "
        f"with a clipping error of {worst.clipping_error:.1%}"
    )


def forward_notes(forward: ForwardSummary) -> dict[str, str]:
    """Return the figures of the whole model, by their headings."""
    notes = {}
    if forward.perplexity is not None:
        notes["Perplexity"] = f"{forward.perplexity:.4g}"
        if forward.reference_perplexity is not None:
            change = forward.perplexity / forward.reference_perplexity - 1
            notes["Perplexity"] += f"; the reference's is {forward.reference_perplexity:.4g}"
            notes["Perplexity"] += f" ({change:+.1%})" if change < 10 else ""
    if logits := forward.logits:
        notes["KL"] = f"{logits.kl:.3g} nats, with a standard error of {logits.kl_standard_error:.2g}"
        notes["KL's tail"] = f"99th percentile {logits.kl_p99:.3g}, largest {logits.kl_max:.3g}"
        notes["Logits"] = f"top-1 agreement {logits.top1_agreement:.1%}, cosine {logits.cosine:.5f}"
    words = {"activations": "activations", "kv_cache": "the KV cache"}
    notes["Counted"] = " and ".join(["the weights", *(words[name] for name in forward.quantized)])
    notes["Counted"] += ", as this deployment rounds them" if forward.quantized else " alone"
    if forward.input_ranges:
        notes["Input range"] = _describe_room(forward.input_ranges[0])
    if forward.kv_ranges:
        notes["KV range"] = _describe_room(forward.kv_ranges[0])
    if forward.first_wrong:
        notes["First wrong"] = forward.first_wrong
    return notes
