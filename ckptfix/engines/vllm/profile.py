"""The shape of what is known about one family in vLLM."""

from collections.abc import Callable
from dataclasses import dataclass

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.interface import CheckpointTraits, Suspect
from ckptfix.engines.vllm import faults, formats, linear_kernels, loading, settings, sizes
from ckptfix.engines.vllm.requirements import Loader
from ckptfix.engines.vllm.rule import VllmRule
from ckptfix.models.architecture import Architecture


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One family's loader, and the rules that hold for that family alone."""

    family: str
    loader: Loader
    reasoning_parser: str
    tool_parser: str
    wrappers: tuple[str, ...] = ()
    """The multimodal classes around this family that vLLM has."""
    needs_remote_code: Callable[[Architecture], bool] = lambda architecture: False
    """Whether only the checkpoint's own code can read its config."""
    loading_rules: tuple[VllmRule, ...] = ()
    kernel_rules: tuple[VllmRule, ...] = ()
    suspect: Callable[[CheckpointTraits, Deployment, bool], Suspect | None]
    """The family's likeliest fault in a wrong server, given whether its GPU may be a Blackwell."""

    @property
    def rules(self) -> tuple[VllmRule, ...]:
        """Every rule for this family, in the order in which vLLM would meet them."""
        return (
            *loading.PLUGIN,
            *self.loading_rules,
            *settings.RULES,
            *formats.RULES,
            *loading.MODELOPT,
            *loading.GPTQ_AND_COMPRESSED_TENSORS,
            *loading.ANY_LAYOUT,
            *sizes.RULES,
            *faults.KERNEL_CHOICE,
            *self.kernel_rules,
            *faults.KERNEL_FAULTS,
            *linear_kernels.RULES,
        )
