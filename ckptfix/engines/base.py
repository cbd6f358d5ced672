"""What the engines do alike, once each has stated its flags, its rules and its use of memory."""

import os
from abc import abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptfix.engines import flags, verdict
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.flags import EngineFlags
from ckptfix.engines.grammar import Grammar
from ckptfix.engines.interface import Endpoint, Engine, Memory, Verdict
from ckptfix.engines.shortage import Shortage
from ckptfix.engines.trial import Trial
from ckptfix.engines.unknowns import Release, unknown_gpu, unknown_release
from ckptfix.engines.workaround import choosing_backend, setting
from ckptfix.findings import Finding, finding, fold
from ckptfix.models.model import Model
from ckptfix.remedies import Flags, as_argument, flags_of
from ckptfix.secrecy import shown_command
from ckptfix.storage.documents import section
from ckptfix.storage.sources import Place

_PLAIN_LOAD_FORMATS = (None, "hf", "safetensors")
_IMITATED_CACHES = (None, "bf16", "bfloat16", "float16", "fp8", "fp8_e4m3")
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


class BaseEngine(Engine):
    """An engine whose verdict comes from rules, and whose server is started with flags."""

    grammar: Grammar
    oldest: Release
    newest: Release
    backends: Container[str]
    """The MoE backends that the rules know."""
    kernel_flags: tuple[str, ...]
    """The flags that name other kernels, of which only the known faults are judged."""
    weights_rule: Shortage
    overrides_flag: str
    """The flag that changes settings of config.json."""
    key_variable: str | None = None
    """The variable from which it takes its API key."""
    default_port: int
    unprobed_flags: tuple[str, ...]
    """With any of these, the server does not answer plain HTTP on its port."""

    @abstractmethod
    def trial(self, model: Model, deployment: Deployment) -> Trial[Any] | None:
        """Return the model on this deployment, or None where the engine has no profile for it."""

    @abstractmethod
    def needed_flags(self, model: Model, deployment: Deployment) -> Mapping[str, str | None]:
        """Return the flags that the deployment's settings and the model call for; None where one is not needed."""

    @property
    def program(self) -> str:
        return self.grammar.programs[0][0]

    def _unknown_settings(self, deployment: Deployment) -> Iterator[Finding]:
        if deployment.moe_backend is not None and deployment.moe_backend not in self.backends:
            where = f"{self.grammar.setting_flags['moe_backend']} {deployment.moe_backend}"
            yield finding("backend-unknown", where, rule="backend-unknown")
        yield from unknown_release(deployment, self.oldest, self.newest)
        yield from unknown_gpu(deployment)

    def _flags_that_never_serve(self, model: Model, deployment: Deployment) -> Iterator[Finding]:
        """These hold for any family."""
        given, hidden = deployment.engine_flags, section(model.record, "original").get("hidden_size")
        if flags.choice(given, "--load-format") == "dummy":
            yield finding("weights-not-loaded", "--load-format dummy", evidence="source", rule="weights-not-loaded")
        has_adapters = any(flags.has(given, name) for name in ("--enable-lora", "--lora-paths"))
        if has_adapters and hidden not in (None, model.config.get("hidden_size")):
            yield finding("adapters-do-not-fit", "--enable-lora", evidence="source", rule="adapters-do-not-fit")

    def _unjudged_flags(self, deployment: Deployment) -> Iterator[str]:
        given = [name for name in self.grammar.not_judged if flags.has(deployment.engine_flags, name)]
        if flags.choice(deployment.engine_flags, "--load-format") not in (*_PLAIN_LOAD_FORMATS, "dummy"):
            given.append("--load-format")
        if given:
            yield f"what these flags change, in the numbers or in memory: {', '.join(given)}"
        if given := [name for name in self.kernel_flags if flags.choice(deployment.engine_flags, name)]:
            yield f"whether the GPU runs the kernels that these name, beyond their known faults: {', '.join(given)}"

    def _not_judged(self, model: Model, deployment: Deployment) -> Verdict:
        """Only the stored size is known, which the weights take at least."""
        wrapper, card, given = model.architecture.wrapper, deployment.card, deployment.engine_flags
        title = (wrapper.model_class[:60] if wrapper else "") or model.architecture.family.title
        detail = (
            f"ckptfix does not know how {deployment.engine_title} loads {title}, and has not judged whether it serves."
        )
        findings = [finding("engine-not-judged", "model_type", detail, rule="engine-not-judged")]
        matrices = (model.matrices[slot.name] for slot in model.slots() if not slot.is_mtp)
        stored = sum(min(matrix.codes.nbytes, 2 * matrix.shape[0] * matrix.shape[1]) for matrix in matrices)
        share = stored // (deployment.gpus * max(1, flags.count(given, "--pipeline-parallel-size") or 1))
        fits = None
        if card.memory and share > card.memory and not flags.has(given, "--cpu-offload-gb"):
            findings.insert(0, self.weights_rule.of_weights(share, card.memory, deployment, None))
            fits = False
        return Verdict(
            findings=tuple(findings),
            not_checked=("whether the engine serves it: ckptfix has no profile for this family",),
            is_supported=False,
            memory=Memory(fits=fits, weight_bytes=share, gpu_bytes=card.memory),
        )

    def judge(self, model: Model, deployment: Deployment, ignored: Container[str] = ()) -> Verdict:
        if not deployment.has_engine:
            return Verdict(is_supported=self.supports(model.architecture.family))
        trial = self.trial(model, deployment)
        found = verdict.judge(trial, ignored) if trial else self._not_judged(model, deployment)
        findings = [*found.findings, *self._flags_that_never_serve(model, deployment)]
        if trial:
            findings += self._unknown_settings(deployment)
        not_checked = (*found.not_checked, *self._unjudged_flags(deployment))
        return replace(found, findings=fold(findings), not_checked=not_checked)

    def working_tp_degrees(self, model: Model, deployment: Deployment) -> list[int]:
        trial = self.trial(model, deployment if deployment.has_engine else deployment.on_engine(self.name))
        return verdict.working_tp_degrees(trial) if trial else []

    def without_backend(self, deployment: Deployment) -> Deployment:
        return choosing_backend(self.grammar.setting_flags["moe_backend"], None).applied_to(deployment)

    def with_tp(self, deployment: Deployment, tp: int) -> Deployment:
        return setting(self.grammar.setting_flags["tp"], tp).applied_to(replace(deployment, tp=tp))

    def is_started_by(self, words: Sequence[str]) -> bool:
        return bool(self.grammar.program_in(words))

    def read_flags(self, words: Sequence[str]) -> EngineFlags:
        return self.grammar.read(words)

    def settings_in(self, given: EngineFlags) -> dict[str, tuple[str, Any]]:
        return {key: (name, flags.value_of(given, name)) for key, name in self.grammar.setting_flags.items()}

    def flags_by_option(self, deployment: Deployment) -> Flags:
        options = {name: next(iter(flags_of(**{key: True}))) for key, name in self.grammar.setting_flags.items()}
        grouped: dict[str, tuple[str, ...]] = {}
        for flag in deployment.engine_flags:
            option = options.get(flag.name, flag.name)
            grouped[option] = (*grouped.get(option, ()), *shown_command(flag.words))
        return grouped

    def revision(self, given: EngineFlags) -> str | None:
        return flags.value_of(given, "--revision")

    def named_models(self, deployment: Deployment) -> list[str]:
        return [flag.value for flag in deployment.engine_flags if flag.name == self.grammar.model_flag and flag.value]

    def brings_tokenizer(self, deployment: Deployment) -> bool:
        return any(flags.has(deployment.engine_flags, name) for name in (self.tokenizer_flag, "--skip-tokenizer-init"))

    def brings_chat_template(self, deployment: Deployment) -> bool:
        return self.brings_tokenizer(deployment) or flags.has(deployment.engine_flags, "--chat-template")

    def serve_command(self, model: Model, deployment: Deployment, place: Place) -> list[str]:
        command = deployment.engine_flags
        if place.revision is None or self.revision(command) != place.revision:
            command = tuple(flag for flag in command if flag.name != "--revision")  # That was the source's.
        for name, value in {"--revision": place.revision, **self.needed_flags(model, deployment)}.items():
            is_left_open = flags.value_of(command, name) in (None, "auto", flags.OFF)
            if value is not None and is_left_open:
                command = flags.with_value(command, name, value)
        return [*self.grammar.programs[0], as_argument(place.name), *(word for flag in command for word in flag.words)]

    def naming_flags(self, deployment: Deployment, name: str) -> list[str]:
        is_named = flags.has(deployment.engine_flags, "--served-model-name")
        return [] if is_named else ["--served-model-name", as_argument(name)]

    def obstacle_to_probing(self, given: EngineFlags) -> str | None:
        """Say which flag keeps the probe from asking the server, if one does."""
        for name in self.unprobed_flags:
            if flags.has(given, name):
                return f"it asks over plain HTTP on this machine, which the engine's {name} rules out"
        return "the engine chooses its port itself" if flags.count(given, "--port") == 0 else None

    def _overrides_positions(self, given: EngineFlags) -> bool:
        """A longer context is the one common reason to override the config, and moves every number a little."""
        overrides = [word for flag in given if flag.name == self.overrides_flag for word in flag.words or [flag.value]]
        return any("rope_" in str(word) for word in overrides)

    def _doubt(self, given: EngineFlags) -> str | None:
        if self._overrides_positions(given):
            return f"{self.overrides_flag} changes how positions are encoded"
        if (cache := flags.choice(given, "--kv-cache-dtype")) not in _IMITATED_CACHES:
            return f"the probe does not imitate --kv-cache-dtype {cache}"
        if flags.choice(given, "--load-format") == "dummy":
            return "--load-format dummy loads no weights"
        if flags.choice(given, "--logprobs-mode") not in (None, "raw_logprobs"):
            return "--logprobs-mode changes what the server reports"
        return None

    def endpoint(self, deployment: Deployment) -> Endpoint:
        given = deployment.engine_flags
        host = flags.value_of(given, "--host") or ""
        port = flags.count(given, "--port")
        has_port = port != 0 and not any(flags.has(given, name) for name in ("--uds", "--headless"))
        return Endpoint(
            host=_LOOPBACK.get(host, host),
            port=(port or self.default_port) if has_port else None,
            socket_path=flags.value_of(given, "--uds"),
            api_key=flags.value_of(given, "--api-key") or os.environ.get(self.key_variable or ""),
            has_fp8_cache=(flags.choice(given, "--kv-cache-dtype") or "").startswith("fp8"),
            obstacle=self.obstacle_to_probing(given),
            doubt=self._doubt(given),
        )
