"""What ckptfix needs to know of a serving engine. Nothing here reads a tensor's values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ckptfix.engines import flags
from ckptfix.engines.command_line import CommandLine
from ckptfix.engines.deployment import Deployment, known_releases, spell_release
from ckptfix.engines.evidence import ON_ONE_GPU
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.memory import Budget, Shortage
from ckptfix.engines.requirements import Requirements
from ckptfix.engines.rules import Case, Rule
from ckptfix.engines.settings import EngineSettings, Loader
from ckptfix.models.architecture import Architecture, Family
from ckptfix.models.model import Model
from ckptfix.remedies import as_argument
from ckptfix.storage.sources import Place

HOLD_MODULE = "ckptfix_hold"
"""The name under which a server's process finds `serving/hold.py`."""
_DRAFTING_FLAGS = ("--speculative-config", "--speculative-algorithm")


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What is known of one family in one engine."""

    family: str
    loader: Loader
    reasoning_parser: str
    tool_parser: str
    faults: tuple[Rule, ...]
    targets: tuple[str, ...] | None = None
    """The targets whose outputs the engine serves, where those are few."""
    wrappers: tuple[str, ...] = ()
    """The multimodal classes around this family that the engine has."""
    needs_remote_code: Callable[[Architecture], bool] = lambda architecture: False
    """Whether only the checkpoint's own code can read its config."""
    harmless_codes: Callable[[Model], Iterable[str]] = lambda model: ()
    """The faults of the files that this family's loader copes with."""


class Engine(ABC):
    """An engine states these facts and fills in the abstract methods. `prediction.py` makes a verdict of them."""

    name: str
    """That of its package, and of the deployment's setting for its release."""
    command_line: CommandLine
    variables: tuple[str, ...]
    """Those of its environment variables that bear on the verdict."""
    profiles: Mapping[str, Profile]
    backends: tuple[str, ...]
    """The MoE backends that the table of evidence covers."""
    memory_rules: tuple[Shortage, ...]
    """The one for the weights comes first."""

    @abstractmethod
    def settings(self, model: Model, deployment: Deployment, profile: Profile) -> EngineSettings:
        """Return what the engine makes of its flags, the checkpoint and the GPU."""

    @abstractmethod
    def rules(self, profile: Profile) -> tuple[Rule, ...]:
        """Return every rule for this family, in the order in which the engine would meet them."""

    @abstractmethod
    def unjudged_flags(self, case: Case) -> Iterator[str]:
        """Name the flags that bring in kernels, or a way of loading, for which there is no evidence."""

    @abstractmethod
    def budget(self, settings: EngineSettings, cases: list[Case]) -> Budget:
        """Return how it would divide the fullest GPU."""

    @abstractmethod
    def requirements(self, profile: Profile, deployment: Deployment) -> Requirements:
        """Return the sizes and formats that an output must have."""

    @abstractmethod
    def needed_flags(self, model: Model, deployment: Deployment) -> Mapping[str, str | None]:
        """Return the flags that the deployment's settings and the model call for; None where one is not needed."""

    @abstractmethod
    def holding(self, deployment: Deployment) -> tuple[list[str], dict[str, str]]:
        """Return the flags and variables with which the server runs HOLD_MODULE in front of its routes."""

    @property
    def releases(self) -> tuple[int, ...]:
        """Those that the table of evidence has."""
        return known_releases(self.name)

    def versions_after(self, deployment: Deployment) -> list[str]:
        """Return the first version of each later release that the table has."""
        return [f"{spell_release(release)}.0" for release in self.releases if release > deployment.release]

    def parallel_mode(self, deployment: Deployment) -> str:
        """Name the way in which the model is split, as the table of evidence does."""
        if deployment.gpus == 1:
            return ON_ONE_GPU
        return ("dp" if deployment.dp > 1 else "tp") + ("+ep" if deployment.ep else "")

    def expert_ranks(self, deployment: Deployment) -> int:
        """Return how many ranks share each expert's intermediate axis."""
        return deployment.expert_ranks

    def harmless_codes(self, settings: EngineSettings, profile: Profile) -> Iterator[str]:
        """Name the faults of the files that do no harm under these settings."""
        if settings.choice("--kv-cache-dtype") and settings.has_plain_cache:
            yield from ("kv-cache-unsupported", "kv-scales-uncalibrated", "kv-scale-too-small", "kv-scales-missing")
        yield from profile.harmless_codes(settings.model)

    def fatal_codes(self, deployment: Deployment) -> Iterator[str]:
        """Name the faults of the files that mostly only warn, and stop this deployment. They hold for any family."""
        drafting = [flags.value_of(deployment.engine_flags, name) for name in _DRAFTING_FLAGS]
        has_own_drafter = any('"model"' in str(value) for value in drafting)
        if not has_own_drafter and any(word in str(value).lower() for value in drafting for word in ("mtp", "nextn")):
            yield "mtp-count-mismatch"

    def supports(self, family: Family) -> bool:
        """Whether ckptfix knows how the engine loads this family."""
        return family.name in self.profiles and not family.is_inferred

    def profile_of(self, model: Model) -> Profile | None:
        """Return None where ckptfix does not know how the engine loads the family, or the class around it."""
        architecture = model.architecture
        if not self.supports(architecture.family):
            return None
        profile = self.profiles[architecture.family.name]
        if architecture.wrapper and architecture.wrapper.model_class not in profile.wrappers:
            return None
        return profile

    def nearest_release(self, deployment: Deployment) -> int:
        """Return the known release whose faults the deployment is taken to have."""
        return max((known for known in self.releases if known <= deployment.release), default=self.releases[0])

    def serve_flags(self, model: Model, deployment: Deployment, place: Place) -> EngineFlags:
        """Return the flags that serve the model: the deployment's, and those that the model needs."""
        command = deployment.engine_flags
        if place.revision is None or flags.value_of(command, "--revision") != place.revision:
            command = tuple(flag for flag in command if flag.name != "--revision")  # That was the source's.
        for name, value in {"--revision": place.revision, **self.needed_flags(model, deployment)}.items():
            is_left_open = flags.value_of(command, name) in (None, "auto", flags.OFF)
            if value is not None and is_left_open:
                command = flags.with_value(command, name, value)
        return command

    def serve_command(self, place: Place, given: EngineFlags) -> list[str]:
        """Return the whole command."""
        return [*self.command_line.programs[0], as_argument(place.name), *flags.words_of(given)]

    def suggested_flags(self, model: Model, given: EngineFlags) -> list[str]:
        """Return the flags with which the server would parse the model's reasoning and tool calls."""
        profile = self.profile_of(model)
        if not (profile and model.architecture.expert_groups):  # A family's older, dense models write other formats.
            return []
        suggested = []
        if not flags.has(given, "--reasoning-parser"):
            suggested += ["--reasoning-parser", profile.reasoning_parser]
        if not flags.has(given, "--tool-call-parser"):
            suggested += ["--tool-call-parser", profile.tool_parser]
            suggested += [name for name in self.command_line.tool_switches if not flags.has(given, name)]
        return suggested
