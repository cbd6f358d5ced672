"""One call of `convert`: what was asked for, and all that decides the output's bytes."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.manifest import Manifest, Stamp
from ckptfix.operations.launching import with_launches
from ckptfix.options import ConversionOptions
from ckptfix.reports import ConvertReport
from ckptfix.storage.documents import Document, encode_document
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import Place, Source, inodes_of, portable_name
from ckptfix.targets import RECIPE_REVISION


@dataclass(frozen=True)
class Job:
    """The inputs as they are at one moment, in the form in which a manifest records them."""

    source: Stamp
    options: Document
    deployment: Document

    def has_source_of(self, manifest: Manifest) -> bool:
        """Whether the source is the manifest's, as it was then."""
        return (manifest.source.name, manifest.source.stamp) == (self.source.name, self.source.stamp)

    def has_inputs_of(self, manifest: Manifest) -> bool:
        """Whether the reference is known too: one that was compared later was found to give the same bytes."""
        known = [manifest.source.reference_stamp]
        if manifest.result.comparison:
            known.append(manifest.result.comparison.reference.stamp)
        return self.has_source_of(manifest) and self.source.reference_stamp in known

    def is_recorded_in(self, manifest: Manifest) -> bool:
        """Whether the inputs and the recipe are the manifest's. If not, the bytes may still come out the same."""
        return self.has_inputs_of(manifest) and manifest.recipe_revision == RECIPE_REVISION

    def identity(self, files: list[PlannedFile]) -> str:
        """Name this job for a rerun that resumes it. The engine's flags are not in a job, and can change its plan."""
        planned = {file.name: file.size for file in files}
        return xxhash.xxh3_128_hexdigest(encode_document({**asdict(self), "recipe": RECIPE_REVISION, "files": planned}))


@dataclass(frozen=True, kw_only=True)
class ConvertRequest:
    """The arguments of a conversion, located and checked."""

    source: Source
    reference: Source | None
    dst: str
    """As reports show it."""
    options: ConversionOptions
    deployment: Deployment
    prompts: list[Any] | None = None
    force: bool = False
    forward: bool = False
    tries_inversions: bool = True
    """Whether tokens must bear out an inverted scale, where no forward pass is asked for."""
    default_device: str = "auto"
    """Where --recalibrate and --restore run their tokens, unless --device says."""

    @cached_property
    def destination(self) -> Path:
        return Path(os.path.realpath(self.dst))

    def fetched(self, source: Source) -> Source:
        """A dry run downloads nothing."""
        return source if self.options.dry_run else source.download()

    def job(self, linked: Iterable[Path] = ()) -> Job:
        """Describe the inputs as they are now. The output shares the `linked` files with them."""
        inodes = inodes_of(linked)
        reference = self.reference
        stamp = Stamp(
            portable_name(self.source), self.source.stamp(inodes), reference.stamp(inodes) if reference else None
        )
        options = self.options.recorded(portable_name(reference) if reference else None)
        if self.options.recalibrate:
            options["prompts"] = self.prompts and xxhash.xxh3_64_hexdigest(encode_document({"prompts": self.prompts}))
        return Job(stamp, options, self.deployment.settings())

    def empty_report(self) -> ConvertReport:
        """Return a report with only the request filled in."""
        return ConvertReport(
            ok=False,
            source=self.source.name,
            destination=self.dst,
            deployment=self.deployment,
            dry_run=self.options.dry_run,
            source_bytes=sum(self.source.sizes.values()),
        )

    def with_verdict(self, report: ConvertReport, fleet: Fleet) -> ConvertReport:
        """Add the engine's part, which depends on the user's flags and so is never stored."""
        report = report.extended(fleet.findings_to_report(), fleet.verdict.not_checked)
        return with_launches(report, fleet, Place(self.dst))
