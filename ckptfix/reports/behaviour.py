"""The figures of a forward pass, and of a probe of a live server."""

from dataclasses import dataclass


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
    kl: float
    """The mean over tokens of KL(reference, checkpoint), in nats."""
    cosine: float
    """The median over tokens, of centred logits."""
    top1_agreement: float


@dataclass(frozen=True)
class InputRange:
    """The inputs of one projection against its input scale; for experts, of that projection in all of a layer's."""

    name: str
    largest: float
    allowed: float
    clipping_error: float
    """The relative error of the inputs from clipping alone."""
    error: float
    """From clipping and rounding together."""


@dataclass(frozen=True)
class ForwardSummary:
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


FORWARD_HEADINGS = ("layer", "part", "adds", "limit", "settings", "routing", "drift")


def forward_row(layer: LayerBehaviour) -> list[str]:
    """The cells under FORWARD_HEADINGS, for the terminal and the HTML page."""
    number = next((word for word in layer.name.split(".") if word.isdigit()), "-")
    figures = (layer.added_error, layer.limit, layer.settings_error, layer.routing_agreement, layer.drift)
    return [number, layer.kind, *("-" if figure is None else f"{figure:.1%}" for figure in figures)]


def forward_notes(forward: ForwardSummary) -> dict[str, str]:
    notes = {}
    if logits := forward.logits:
        notes["Logits"] = f"KL {logits.kl:.3g}, cosine {logits.cosine:.5f}, top-1 agreement {logits.top1_agreement:.0%}"
    if forward.input_ranges:
        worst = forward.input_ranges[0]
        notes["Input range"] = (
            f"{worst.name} has least room: {worst.largest / worst.allowed:.3g} times what its scale allows, "
            f"with a clipping error of {worst.clipping_error:.1%}"
        )
    return notes | ({"First wrong": forward.first_wrong} if forward.first_wrong else {})
