"""What `serve` works out from tokens before the engine starts. Each result is kept, so a second start repeats none."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ckptfix import __version__
from ckptfix.context import Context
from ckptfix.engines.interface import Verdict
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, failures
from ckptfix.operations.cache import Cache, digest
from ckptfix.operations.forward import COULD_NOT_RUN, ForwardCheck, ForwardOptions, check_forward
from ckptfix.operations.loading import load, load_reference
from ckptfix.operations.output_tokens import original_reading
from ckptfix.operations.probe import expected_of
from ckptfix.probe.expected import Expected
from ckptfix.serving.child import call_in_child
from ckptfix.storage.sources import Folder, Source
from ckptfix.targets.options import Options

Result = TypeVar("Result")


@dataclass(frozen=True)
class TokenResults:
    """Each is None where it was not wanted, or could not be had."""

    forward: ForwardCheck | None = None
    expected: Expected | None = None
    failure: tuple[Finding, ...] = ()
    """Why one could not."""


@dataclass(frozen=True, kw_only=True)
class TokenJob:
    """The checkpoint that the engine will load, and what to run through it."""

    served: Folder
    source: Folder | None
    """What it was converted from."""
    reference: Folder | None
    tokenizer: Folder | None
    """The one that the engine's flags bring."""
    options: Options
    verdict: Verdict
    forward: ForwardOptions | None
    wants_expected: bool
    device: str | None
    prompts: list[Any] | None

    def passes(self, forward: ForwardCheck | None) -> bool:
        return forward is None or not failures(forward.findings, self.options.ignore)

    def __call__(self, context: Context) -> TokenResults:
        reading = load(self.served, None if self.source else self.options.source_gate_up)
        sources: list[Source] = [folder for folder in (self.tokenizer, self.served) if folder]
        forward = None
        if self.forward:
            reference = load_reference(self.reference) if self.reference else None
            original = original_reading(self.source, self.options) if self.source else None
            forward = check_forward(reading, reference, sources, self.forward, self.verdict, context, original)
        if not (self.wants_expected and self.passes(forward)):
            return TokenResults(forward)
        context.progress.note("Computing what the server should answer.")
        try:
            return TokenResults(forward, expected_of(reading, sources, self.prompts, self.device, context)[0])
        except (Refusal, EnvironmentFailure) as error:
            return TokenResults(forward, failure=error.findings)


def _adapter(kind: type[Result]) -> TypeAdapter[list[Result]]:
    """In a list, as pydantic takes no settings for a bare dataclass. A broken model's figures may be infinite."""
    return TypeAdapter(list[kind], config=ConfigDict(ser_json_inf_nan="constants"))  # type: ignore[valid-type]


def _recall(cache: Cache, name: str, kind: type[Result]) -> Result | None:
    with suppress(ValidationError, IndexError):
        return _adapter(kind).validate_json(cache.recall(name) or b"[]")[0]
    return None


def _names(job: TokenJob, contents: dict[str, str]) -> tuple[str, str]:
    """Name the forward pass's result and the expected values, by all that decides each."""
    facts = {"prompts": job.prompts, "order": job.options.source_gate_up, "ckptfix": __version__}
    facts |= {role: contents.get(role) for role in ("served", "tokenizer")}
    verdict = job.verdict
    forward = digest(
        **facts,
        compared=contents.get("reference"),
        source=contents.get("source"),
        max_kl=job.forward and job.forward.max_kl,
        rounded=[verdict.quantizes_expert_inputs, verdict.quantized_linear_inputs, verdict.quantizes_kv_cache],
    )
    return f"{forward}.forward", f"{digest(**facts)}.expected"


def token_results(job: TokenJob, contents: dict[str, str], cache: Cache, context: Context) -> TokenResults:
    """Return what the job asks for, from the cache where it can. `contents` has a digest for each of its folders."""
    forward_name, expected_name = _names(job, contents)
    forward = _recall(cache, forward_name, ForwardCheck) if job.forward else None
    expected = _recall(cache, expected_name, Expected) if job.wants_expected else None
    left = replace(job, forward=None if forward else job.forward, wants_expected=job.wants_expected and not expected)
    if not (job.passes(forward) and (left.forward or left.wants_expected)):
        return TokenResults(forward, expected)
    try:
        new = call_in_child(left, context)
    except EnvironmentFailure as error:
        if error.findings[0].code not in COULD_NOT_RUN:
            raise
        return TokenResults(forward, expected, error.findings)
    if new.forward and new.forward.summary:
        cache.keep(forward_name, _adapter(ForwardCheck).dump_json([new.forward]))
    if new.expected:
        cache.keep(expected_name, _adapter(Expected).dump_json([new.expected]))
    return TokenResults(forward or new.forward, expected or new.expected, new.failure)
