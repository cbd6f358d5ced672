"""The releases whose source the rules were read against.

In this folder a release is the N of vLLM 0.N.
"""

from collections.abc import Container
from itertools import groupby

from ckptfix.engines.deployment import Deployment

OLDEST, NEWEST = 20, 35


def since(release: int) -> range:
    """Return this release and all later ones."""
    return range(release, NEWEST + 1)


def before(release: int) -> range:
    """Return all the releases before this one."""
    return range(OLDEST, release)


EVERY_RELEASE = since(OLDEST)


def nearest_release(deployment: Deployment) -> int:
    """Return the known release that the deployment is judged as."""
    major, minor = deployment.release
    return NEWEST if major else min(max(minor, OLDEST), NEWEST)


def describe_releases(releases: Container[int]) -> str:
    """Spell some releases as ranges, such as `0.20 to 0.25, 0.28`."""
    runs = [list(run) for is_in, run in groupby(EVERY_RELEASE, lambda release: release in releases) if is_in]
    return ", ".join(f"0.{run[0]} to 0.{run[-1]}" if len(run) > 1 else f"0.{run[0]}" for run in runs)
