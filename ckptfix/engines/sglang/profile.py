"""The shape of what is known about one family in SGLang."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ckptfix.engines.interface import CheckpointTraits, Suspect
from ckptfix.engines.sglang import methods, runners, settings, sizes
from ckptfix.engines.sglang.rule import SglangCase, SglangRule
from ckptfix.models.model import Model


@dataclass(frozen=True, kw_only=True)
class SglangProfile:
    """One family's loader and default runner, and the rules that hold for that family alone."""

    family: str
    targets: tuple[str, ...]
    """The targets whose outputs SGLang serves."""
    takes_quantized_linears: bool
    reasoning_parser: str
    tool_parser: str
    default_runner: Callable[[SglangCase], str | None]
    """What SGLang makes of `auto` for this family, before the experts' format has its say."""
    own_rules: tuple[SglangRule, ...]
    harmless_codes: Callable[[Model], Iterable[str]] = lambda model: ()
    """The faults of the files that this family's loader copes with."""
    suspect: Callable[[CheckpointTraits], Suspect | None] = lambda traits: None
    """The family's likeliest fault in a wrong server."""

    @property
    def rules(self) -> tuple[SglangRule, ...]:
        """Every rule for this family, in the order in which SGLang would meet them."""
        return (*settings.RULES, *methods.RULES, *self.own_rules, *runners.RULES, *sizes.RULES)
