"""Print results as Markdown."""

from benchmarks.measure import Cost


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    row(*cells)
    print("|" + "---|" * len(cells))


def megabytes(cost: Cost) -> str:
    return f"{cost.private_bytes / 1e6:.0f} MB"
