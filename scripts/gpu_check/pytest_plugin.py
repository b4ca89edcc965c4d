"""Records each failure as it happens, and counts the passed tests. pytest itself says both only at its end."""

import pytest

from lorakeet.common.errors import LONGEST_COMPLAINT, one_line
from scripts.gpu_check.report import Job, Report

COUNT_EVERY = 25  # tests


class Recorder:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._passed = 0

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._record_failure(report)
        elif report.passed and report.when == "call":
            self._passed += 1
            if self._passed % COUNT_EVERY == 0:
                print()  # ends pytest's line of dots
                self._report.fact("tests passed so far", self._passed, detail=True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._record_failure(report)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        print()
        self._report.fact("tests passed", self._passed)
        if session.exitstatus == pytest.ExitCode.OK and not self._passed:  # All were skipped.
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _record_failure(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message if crash else report.longreprtext[-LONGEST_COMPLAINT:]
        print()
        self._report.check(report.nodeid, passed=False, evidence=one_line(reason)[:LONGEST_COMPLAINT])


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-check-job")
    parser.addoption("--gpu-check-card")


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    if not is_worker:
        report = Report(Job.from_json(config.getoption("gpu_check_job")), config.getoption("gpu_check_card"))
        config.pluginmanager.register(Recorder(report))
