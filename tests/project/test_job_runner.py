"""The runner behind scripts/test-gpu goes on past failures, and after it has been stopped."""

import math
import sys

import pytest

from support.servers import ROOT


@pytest.fixture
def job_runner(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    import job_runner

    return job_runner


def test_outcomes_are_kept_until_the_source_changes(job_runner, tmp_path):
    def job(name, code, **options):
        note = f"open({str(tmp_path / 'ran')!r}, 'a').write({name!r})"
        return job_runner.Job(name, [sys.executable, "-c", f"{note}; {code}"], **options)

    def run(revision="first", seconds=math.inf, job_seconds=100):
        (tmp_path / "ran").write_text("")
        runner = job_runner.Runner(tmp_path, revision, seconds, job_seconds)
        runner.run(jobs, at_once=1)
        passed = {name: outcome.passed for name, outcome in runner.outcomes.items()}
        return (tmp_path / "ran").read_text(), passed

    jobs = [job("a", "exit(1)"), job("b", "print(96)", must_print="97")]
    assert run(seconds=0) == ("a", {"a": False})
    assert run() == ("b", {"a": False, "b": False})
    jobs.append(job("c", "print(97)", must_print="97"))
    assert run() == ("c", {"a": False, "b": False, "c": True})
    assert run("second")[0] == "abc"
    jobs[:] = [job("d", "import time; time.sleep(100)")]
    assert run("third", job_seconds=0.2)[1] == {"d": False}
