"""What ckptfix has to say about a checkpoint, and the error that carries it when work cannot go on."""

import errno
import shlex
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ckptfix.codes import CODES, Severity
from ckptfix.remedies import Invocation, Remedy, as_remedy
from ckptfix.secrecy import without_logins, without_secrets

_RANK = {"error": 0, "warning": 1, "info": 2}


@dataclass(frozen=True)
class Finding:
    """One fault or remark. `where` holds names as stored: tensors, files or config keys."""

    code: str
    severity: Severity
    where: tuple[str, ...]
    message: str
    fix: str
    evidence: str | None = None
    """For a claim about the engine: `measured`, `source` or `reported`."""
    rule: str | None = None
    """For a claim about the engine: the id of its rule, which `explain` and `--ignore` take."""
    command: list[str] | None = field(default=None, compare=False)
    """The remedy as arguments to run. Its only placeholder is DST, where the user has named none."""
    how_to_fix: Remedy = field(default=Remedy(""), repr=False, compare=False, metadata={"json": False})
    """What `fix` and `command` are made from."""

    def with_remedy(self, fix: Remedy | str) -> "Finding":
        """Return this finding with another remedy."""
        remedy = as_remedy(fix)
        return replace(self, fix=remedy.text(), command=None, how_to_fix=remedy)

    def for_invocation(self, invocation: Invocation) -> "Finding":
        """Return this finding with the run's paths and options in its remedy."""
        remedy = self.how_to_fix
        if remedy.command is None:
            return self
        command = remedy.arguments(invocation) if remedy.command.can_run(invocation) else None
        return replace(self, fix=remedy.text(invocation), command=command)

    def named_in(self, names: Container[str]) -> str | None:
        """Return its code or its rule, if `names` has one of them."""
        return next((name for name in (self.code, self.rule) if name and name in names), None)


def finding(
    code: str,
    where: str | Iterable[str] = (),
    detail: str | None = None,
    *,
    severity: Severity | None = None,
    fix: Remedy | str | None = None,
    evidence: str | None = None,
    rule: str | None = None,
) -> Finding:
    """Make a finding in the catalogue's words. `detail` takes the place of the code's general summary."""
    entry = CODES[code]
    names = tuple(map(without_logins, (where,) if isinstance(where, str) else where))
    message = f"{without_secrets(detail) if detail else entry.summary} {entry.effect}".strip()
    remedy = as_remedy(fix or entry.remedy)
    return Finding(code, severity or entry.severity, names, message, remedy.text(), evidence, rule, None, remedy)


def fold(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Merge the findings that differ only in `where`, and put the errors first."""
    names: dict[Finding, dict[str, None]] = {}
    for item in findings:
        names.setdefault(replace(item, where=()), {}).update(dict.fromkeys(item.where))
    merged = (replace(item, where=tuple(where)) for item, where in names.items())
    return tuple(sorted(merged, key=lambda item: _RANK[item.severity]))


def errors(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings whose severity is `error`."""
    return [item for item in findings if item.severity == "error"]


def failures(findings: Iterable[Finding], ignored: Container[str] = (), strict: bool = False) -> list[Finding]:
    """Return the errors, and under `strict` the warnings, that --ignore does not name."""
    severities = ("error", "warning") if strict else ("error",)
    return [item for item in findings if item.severity in severities and not item.named_in(ignored)]


class CkptfixError(Exception):
    """Work stopped. `findings` say why, and `exit_code` is what the command line exits with."""

    exit_code = 4

    def __init__(self, *findings: Finding) -> None:
        self.findings = fold(findings)
        super().__init__(*self.findings)

    def __str__(self) -> str:
        return "\n".join(
            f"{item.code}: {' '.join(item.where[:3])}: {item.message} {item.fix}" for item in self.findings
        )


class Refusal(CkptfixError):
    """The checkpoint cannot be read, or the conversion cannot be made."""

    exit_code = 1


class UsageError(CkptfixError, ValueError):
    """An option or an argument is wrong."""

    exit_code = 2


class EnvironmentFailure(CkptfixError):
    """The disk, the network or a permission failed."""

    exit_code = 3


def usage_error(option: str, detail: str, fix: Remedy | str | None = None) -> UsageError:
    """Build the error for a wrong option or argument."""
    return UsageError(finding("usage", option, detail, fix=fix))


def missing_package(error: ImportError) -> EnvironmentFailure:
    """Build the error for a dependency that an install with --no-deps has left out."""
    package = (error.name or "transformers").partition(".")[0]
    fix = f"Run: {shlex.quote(sys.executable)} -m pip install {package}"
    return EnvironmentFailure(finding("extra-missing", package, fix=fix))


@contextmanager
def environment_failures(place: object) -> Iterator[None]:
    """Turn an operating system error into a failure that names the file, or else `place`."""
    try:
        yield
    except OSError as error:
        code = "disk-full" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "io-failed"
        where = str(error.filename or place)
        raise EnvironmentFailure(finding(code, where, f"{error.strerror or error}.")) from error
