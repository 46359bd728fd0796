"""`make check-gpu` leaves a report, whatever fails."""

import sys

from benchmarks.gpu.__main__ import Stage, Step, run


def stage(name, code):
    return Stage(1.0, [Step(name, name, [sys.executable, "-c", code])])


def test_it_goes_on_after_a_failure_and_keeps_what_each_step_said(tmp_path):
    stages = [stage("install", ""), stage("broken", "print('half'); exit('the cause')"), stage("later", "print(42)")]
    assert not run(stages, 600, tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert "## broken: failed\n\nhalf" in report and "the cause" in report and "## later: passed\n\n42" in report


def test_nothing_runs_on_a_machine_that_could_not_be_set_up(tmp_path):
    assert not run([stage("install", "exit('no GPU')"), stage("later", "")], 600, tmp_path / "report")
    report = (tmp_path / "report").read_text()
    assert "no GPU" in report and "| later | later | not run |" in report
