"""One call of `convert`: what was asked for, and the reports that are made of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import fold
from ckptfix.operations.destination import Job, edited_card
from ckptfix.operations.forward import ForwardOptions
from ckptfix.operations.launching import with_launches
from ckptfix.operations.planning import ConversionPlan, plan_conversion
from ckptfix.reports import ConvertReport, OutputFile
from ckptfix.storage.manifest import Manifest
from ckptfix.storage.sources import Place, Source, inodes_of
from ckptfix.targets.options import Options


@dataclass(frozen=True, kw_only=True)
class ConvertRequest:
    """The arguments of a conversion, located and checked."""

    source: Source
    reference: Source | None
    destination: Path
    options: Options
    deployment: Deployment
    force: bool
    forward: ForwardOptions | None
    tries_inversions: bool
    """Whether tokens must bear out an inverted scale, where no forward pass is asked for."""
    blank: ConvertReport
    """A report with only the request filled in."""

    def fetched(self, source: Source) -> Source:
        """A dry run downloads nothing."""
        return source if self.blank.dry_run else source.download()

    def plan(self, old: Manifest | None, context: Context, scan: bool = True) -> ConversionPlan:
        source, reference = self.fetched(self.source), self.reference and self.fetched(self.reference)
        card = edited_card(self.destination, old)
        return plan_conversion(source, reference, self.options, self.deployment, context, card, scan)

    def job(self, linked: Iterable[Path] = ()) -> Job:
        """Describe the inputs as they are now. The output shares the `linked` files with them."""
        return Job.of(self.source, self.reference, self.options, self.deployment, inodes_of(linked))

    def job_of_destination(self, old: Manifest) -> Job:
        files = (self.destination / file for file in old.files)
        return self.job(filter(Path.exists, files) if old.options.get("link") else ())

    def as_stored(self, old: Manifest) -> "ConvertRequest":
        """Whether DST's files are links or copies has no bearing on whether it is current."""
        return replace(self, options=replace(self.options, link=old.options.get("link") or None))

    def planned_report(self, plan: ConversionPlan) -> ConvertReport:
        conversion = plan.candidate.conversion
        return replace(
            self.blank,
            ok=True,
            findings=fold(plan.findings),
            not_checked=tuple(plan.not_checked),
            target=conversion.target,
            fidelity=conversion.fidelity,
            changed=plan.changed,
            steps=tuple(conversion.steps),
            files=tuple(OutputFile(file.name, file.size) for file in plan.files),
            output_bytes=sum(file.size for file in plan.files),
        )


def with_engine(report: ConvertReport, fleet: Fleet) -> ConvertReport:
    """Add the engine's part, which depends on the user's flags and so is never stored."""
    return with_launches(
        report.extended(fleet.verdict.findings, fleet.verdict.not_checked), fleet, Place(report.destination)
    )
