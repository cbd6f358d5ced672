"""What each fault test asserts: the fault is found by code and name, and is repaired or refused."""

import ckptfix
from tests.support import assert_same_model, codes, named, verify_files


def assert_found(folder, code, name, severity="error", **options):
    report = verify_files(folder, **{"vllm": "none", **options})
    assert code in codes(report, severity), report.findings
    assert name in named(report, code)
    assert report.ok == (severity != "error")
    return report


def assert_repaired(folder, healthy, out, **options):
    report = ckptfix.convert(folder, out, **options)
    assert report.ok, report.findings
    assert codes(verify_files(out)) == set()
    if healthy:
        assert_same_model(out, healthy)
    return report


def assert_refused(folder, out, code, **options):
    report = ckptfix.convert(folder, out, **options)
    assert not report.ok and code in codes(report), report.findings
    assert not out.exists() and not list(out.parent.glob(".*partial*"))
    return report


def assert_needs_consent(folder, healthy, out, code, **options):
    refusal = assert_refused(folder, out, code, **options)
    assert any("--allow-lossy (" in item.fix for item in refusal.findings if item.code == "lossy-refused")
    report = assert_repaired(folder, healthy, out, allow_lossy=True, **options)
    assert report.fidelity == "lossy"
    return report
