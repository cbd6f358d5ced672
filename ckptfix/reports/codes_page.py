"""docs/codes.md, from the catalogue that `ckptfix explain` prints. Run `make docs` after changing a code."""

from ckptfix.codes import GROUPS
from ckptfix.engines.registry import RULES

_INTRODUCTION = """# Finding codes

`make docs` writes this page from the catalogue that `ckptfix explain CODE` prints. A code keeps its name in every
release. The severity is the usual one; a finding may have another where the deployment calls for it.
"""
_RULES = """## Engine rules

A finding about the engine names its rule in `rule`. `explain` and `--ignore` take that id. The rules whose evidence is
the engine's own code repeat [the table of evidence](evidence.md); the others are the known faults.
"""
_MENDED = {"none": "", "automatic": "yes", "lossy": "with `--allow-lossy`"}


def page() -> str:
    """Return the text of docs/codes.md."""
    lines = [_INTRODUCTION]
    for title, codes in GROUPS.items():
        lines += [
            f"## {title}\n",
            "| Code | Severity | Meaning | Remedy | `convert` repairs it |",
            "|---|---|---|---|---|",
        ]
        for code in codes:
            meaning = f"{code.summary} {code.effect}".strip()
            lines.append(f"| `{code.name}` | {code.severity} | {meaning} | {code.fix} | {_MENDED[code.repair]} |")
        lines.append("")
    lines += [_RULES, "| Rule | Code | Meaning | Releases | Evidence |", "|---|---|---|---|---|"]
    for rule in RULES.values():
        lines.append(f"| `{rule.name}` | `{rule.code}` | {rule.summary} | {rule.releases} | {rule.evidence} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
