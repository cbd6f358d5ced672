"""The options that would give a working output, as a refusal offers them."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from ckptfix.remedies import Command, Keywords, Remedy, as_flags, flag_name
from ckptfix.targets import TARGETS
from ckptfix.targets.candidate import Candidate, preferences, serving
from ckptfix.targets.conversion import Conversion
from ckptfix.units import format_bytes

NO_TARGET = Remedy("No target serves on this deployment; change it.")


@dataclass(frozen=True)
class Offer:
    """Options, and the output that they give."""

    options: Keywords
    outcome: str

    def __str__(self) -> str:
        return f"{' '.join(as_flags(self.options))} ({self.outcome})"


def with_options(base: Conversion, **changes: Any) -> Conversion:
    """Return the conversion as it would start under other options."""
    return replace(base, options=replace(base.options, **changes))


def _offer(candidate: Candidate, **added: bool) -> Offer:
    conversion = candidate.conversion
    return Offer({"to": conversion.target, **added}, f"{format_bytes(candidate.size)}, {conversion.fidelity}")


def offers(base: Conversion, targets: tuple[str, ...]) -> list[Offer]:
    """Offer the targets that serve. One that needs consent is planned with it, as that can change the output."""
    found = []
    for candidate in serving(base, targets):
        if candidate.conversion.guesses and not base.options.allow_lossy:
            allowed = serving(with_options(base, allow_lossy=True), (candidate.conversion.target,))
            found += [_offer(item, allow_lossy=True) for item in allowed]
        else:
            found.append(_offer(candidate))
    return found


def _all_offers(base: Conversion, first: tuple[str, ...], failed: Container[str] = ()) -> list[Offer]:
    targets = tuple(dict.fromkeys((*first, *preferences(base), *TARGETS)))
    found = offers(base, tuple(target for target in targets if target not in failed))
    if not base.options.weight_only and any(matrix.input_scale for matrix in base.model.matrices.values()):
        for candidate in serving(with_options(base, weight_only=True), targets[:1]):
            if not candidate.conversion.guesses and _offer(candidate) not in found:
                found.insert(0, _offer(candidate, weight_only=True))
    return found


def what_works(base: Conversion, first: tuple[str, ...] = (), failed: Container[str] = ()) -> Remedy:
    """List the options that give an output which serves, starting with the `first` targets that do.

    The `failed` targets are known not to serve under the present options. A plan takes seconds, for a large model.
    """
    without = ["gate_up"] if base.options.gate_up else []
    base = with_options(base, gate_up=None)
    found = _all_offers(base, first, () if without else failed)
    if not found and base.deployment.moe_backend:
        found = _all_offers(replace(base, deployment=base.engine.command_line.without_backend(base.deployment)), first)
        without.append("moe_backend")
    if not found:
        return NO_TARGET
    prose = f"Without {' or '.join(map(flag_name, without))}, these work:" if without else "These work:"
    command = Command("convert", {**found[0].options, **dict.fromkeys(without)})
    return Remedy(prose, command, choices=tuple(map(str, found)))
