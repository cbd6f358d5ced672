"""The half of each fault that needs no GPU, so that its case stays ready for the next run."""

import pytest

from tests.gpu.bench import Bench
from tests.gpu.faults import FAULTS, MEASURED_ON


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.rule)
def test_verify_fails_each_fault_and_says_that_it_was_measured(fault, tmp_path):
    bench = Bench(tmp_path, MEASURED_ON, "sm90")
    if reason := bench.reason_to_skip(fault.case):
        pytest.skip(reason)
    report = bench.verdict(fault.case, bench.prepare(fault.case))
    assert (fault.rule, "error", "measured") in {(item.rule, item.severity, item.evidence) for item in report.findings}
