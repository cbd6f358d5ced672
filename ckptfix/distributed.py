"""A team of torchrun ranks that share a file system. Only small results cross the network."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from ckptfix.findings import CkptfixError, EnvironmentFailure, environment_failures, finding, missing_package
from ckptfix.workers import Result, Team

# A rank may wait as long as another takes to write its shards. A dead rank closes its sockets, which is seen at once.
_PATIENCE = timedelta(days=1)


@contextmanager
def _lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        detail = f"Contact with another rank was lost: {str(error).splitlines()[0][:200]}"
        raise EnvironmentFailure(finding("rank-failed", (), detail)) from error


class Ranks(Team):
    """A team whose members are the ranks of a torchrun job."""

    def __init__(self, workers: int | None = None) -> None:
        super().__init__(workers, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        try:
            from torch import distributed
        except ImportError as error:
            raise missing_package(error) from error
        self._distributed = distributed
        with _lost_ranks():
            distributed.init_process_group("gloo", timeout=_PATIENCE)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        outcome: Any
        try:
            with environment_failures(f"rank {self.rank}"):
                outcome = work()
        except CkptfixError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        with _lost_ranks():
            self._distributed.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, CkptfixError):
                raise outcome
        return outcomes

    def close(self) -> None:
        self._distributed.destroy_process_group()
