"""`outboard jobs`: listing, following, comparing and exporting."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import outboard as ob
from outboard.cli import main
from support.jobs import FOREVER, counter, eventually
from support.servers import TeamServer

HOSTILE = "\x1b[2J\x9b\r\u202e[/red]\nforged"


def outboard(server, user, *words):
    return CliRunner().invoke(main, ["jobs", *words], env=server.environment(user), color=True)


def cells(output):
    return [re.split(r" {2,}", line) for line in output.splitlines()]


@contextlib.contextmanager
def following(server, user, *words, stdout=subprocess.PIPE):
    command = [sys.executable, "-m", "outboard", "jobs", "follow", *words]
    environment = server.environment(user) | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        command, env=environment, stdout=stdout, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def decay(ws, name, rate, steps=4, key="loss", **options):
    ws.feed("x", np.float32(1))

    @ws.function
    def step(rate, data, kind):
        ob.check(rate > 0, "the rate must be positive")
        ws["x"] = ws["x"] * rate
        return {key: ws["x"], "data": data}

    return step.start(rate, np.ones(3), key, steps=steps, name=name, **options)


@pytest.fixture(scope="module")
def sweep(team):
    """Ada's jobs: an old and a new "lr-1" and a "bad" in "a", and an "lr-2" in "b"."""
    a, b = map(team.connect("ada").workspace, "ab")
    jobs = {"old": decay(a, "lr-1", 1e30, 2).wait(), "lr-1": decay(a, "lr-1", 0.5).wait()}
    jobs |= {"bad": decay(a, "bad", -1.0), "lr-2": decay(b, "lr-2", 2.0, 3).wait()}
    eventually(lambda: jobs["bad"].error)
    return jobs


def test_the_list(team, sweep):
    top, *rows = cells(outboard(team, "ada").stdout)
    assert top == ["WORKSPACE", "NAME", "ID", "FUNCTION", "USER", "STARTED", "STATUS", "STEPS"]
    assert [row[:3] + row[6:] for row in rows] == [
        ["a", "lr-1", sweep["old"].id, "done", "2/2"],
        ["a", "lr-1", sweep["lr-1"].id, "done", "4/4"],
        ["a", "bad", sweep["bad"].id, "failed", "0/4"],
        ["b", "lr-2", sweep["lr-2"].id, "done", "3/3"],
    ]
    [job] = json.loads(outboard(team, "ada", "-w", "b", "-w", "ada/b", "--json").stdout)
    data = {"dtype": "float64", "shape": [3]}
    assert job["arguments"] == {"rate": 2.0, "data": data, "kind": "loss"}


def test_the_list_has_what_the_user_may_read_and_loads_nothing(tmp_path):
    with TeamServer(tmp_path) as server:
        server.token("bob")
        for access in ("read", "call", None):
            ws = server.connect("ada").workspace(str(access))
            counter(ws).start(steps=1).wait()
            if access:
                ws.share("bob", access)
        server.stop()
        server.start()
        assert [row[0] for row in cells(outboard(server, "bob").stdout)[1:]] == ["ada/read"]
        assert len(cells(outboard(server, "ada").stdout)) == 4
        top = CliRunner().invoke(main, "top --json", env=server.environment("ada"))
        assert json.loads(top.stdout)["workspaces_loaded"] == 0


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("compare lr-2 lr-1 a/lr-1", ["lr-2", "lr-1"]),
        ("compare lr-*", ["old", "lr-1", "lr-2"]),
        ("compare b/*", ["lr-2"]),
        ("compare -w b", ["lr-2"]),
        ("-w b compare", ["lr-2"]),
    ],
)
def test_choosing_jobs(team, sweep, words, expected):
    found = json.loads(outboard(team, "ada", *words.split(), "--json").stdout)
    assert [job["id"] for job in found] == [sweep[name].id for name in expected]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("compare lr1", 1, "there is no job 'lr1'; did you mean 'lr-1'"),
        ("-w typo", 1, "there is no workspace 'typo'"),
        ("follow", 1, "no job is running"),
        ("export", 2, "give --tensorboard, --csv or both"),
        ("export bad --csv never.csv", 1, "there are no curves"),
        ("follow lr-1 bad", 3, "the rate must be positive"),
    ],
)
def test_failures(team, sweep, words, status, message):
    result = outboard(team, "ada", *words.split())
    assert (result.exit_code, message in result.stderr) == (status, True), result.output


def test_compare(team, sweep):
    assert cells(outboard(team, "ada", "compare", "lr-1", "lr-2", "bad").stdout) == [
        ["JOB", "rate", "STATUS", "STEPS", "train/loss"],
        ["lr-1", "0.5", "done", "4/4", "0.0625"],
        ["lr-2", "2.0", "done", "3/3", "8"],
        ["bad", "-1.0", "failed", "0/4", "-"],
    ]
    [job] = json.loads(outboard(team, "ada", "compare", sweep["old"].id, "--json").stdout)
    assert job["last"] == {"train/loss": "inf"}


def test_export(team, sweep, tmp_path):
    words = ["export", "--tensorboard", f"{tmp_path}/runs", "--csv", f"{tmp_path}/all.csv"]
    assert outboard(team, "ada", *words).exit_code == 0
    assert len((tmp_path / "all.csv").read_text().splitlines()) == 1 + 2 + 4 + 3
    assert len(list(tmp_path.glob("runs/*/*/*tfevents*"))) == 4


@pytest.mark.parametrize("command", ["", "--json", "compare", "follow *"])
def test_names_reach_the_terminal_as_text(team, command):
    ws = team.connect("eve").workspace("[red]")
    for key in (HOSTILE, "loss"):
        decay(ws, HOSTILE, 0.5, key=key).wait()
    output = outboard(team, "eve", *command.split()).output
    assert "[/red]" in output
    assert "\nforged" not in output
    assert output.replace("\n", "").isprintable()


def test_follow_ends_with_the_last_numbers(team, sweep):
    result = outboard(team, "ada", "follow", "lr-1")
    assert (result.exit_code, result.output) == (0, "lr-1: 4/4  done  train/loss=0.0625\n")


def test_a_terminal_gets_a_bar_and_ctrl_c_leaves_the_job_running(team):
    job = counter(team.connect("tom").workspace("w")).start(name="[/b]", steps=10**7, every=10)
    bar = rb"\[/b\] .*\xe2\x94\x81.* steps/s  \d+:\d\d:\d\d left  train=\d"
    screen, terminal = pty.openpty()
    with following(team, "tom", stdout=terminal) as process, os.fdopen(screen, "rb", 0) as shown:
        os.close(terminal)
        text = b""
        while not re.search(bar, text):
            text += shown.read(4096)
        process.send_signal(signal.SIGINT)
        while b"\x1b[?25h" not in text:  # The cursor is shown again.
            text += shown.read(4096)
        assert process.wait() == 130
        assert "The jobs go on" in process.stderr.read()
    assert job.status == "running"
    job.cancel()


def test_follow_outlasts_the_server_and_says_why_a_job_waits(tmp_path):
    with TeamServer(tmp_path) as server:
        job = counter(server.connect("ada").workspace("w")).start(name="n", **FOREVER)
        with following(server, "ada") as process:
            assert "running" in process.stdout.readline()
            server.kill()
            assert any("waiting for the server" in line for line in process.stdout)
            (lost := next(tmp_path.glob("workspaces/*/*.safetensors"))).rename(tmp_path / "backup")
            server.start()
            assert any(re.search("waiting: .*is damaged", line) for line in process.stdout)
            assert re.search("n is waiting: .*is damaged", outboard(server, "ada").stdout)
            (tmp_path / "backup").rename(lost)
            assert any("waiting" not in line for line in process.stdout)
            job.cancel()
            last = process.stdout.read().splitlines()[-1]
            assert last.startswith(f"n: {job.steps_done:,}/{job.steps:,}  cancelled")
            assert process.wait() == 4


def test_follow_goes_on_when_a_job_or_a_workspace_is_deleted(team):
    client = team.connect("del")
    jobs = [counter(client.workspace(name)).start(name=name, **FOREVER) for name in "abc"]
    with following(team, "del") as process:
        assert any(line.startswith("c: ") for line in process.stdout)
        jobs[0].delete()
        client.delete_workspace("b")
        deleted = (line[0] for line in process.stdout if "deleted" in line)
        assert {next(deleted), next(deleted)} == {"a", "b"}
        jobs[2].cancel()
        assert re.search("c: .*cancelled", process.stdout.read())
        assert process.wait() == 4


def test_evaluations_and_the_best_of_them(team):
    for rate in (1, 2):
        ws = team.connect("val").workspace(f"w{rate}")
        ws.feed("x", np.int64(0))

        @ws.function
        def step(rate, ws=ws):
            ws["x"] = ws["x"] + rate
            return ws["x"]

        evaluate = ws.function(lambda ws=ws: {"error": abs(ws["x"] - 4)})
        options = {"evaluate": evaluate, "evaluate_every": 2, "keep_best": True, "patience": 2}
        step.start(rate, name="up", steps=7, **options).wait()
    assert cells(outboard(team, "val", "compare").stdout) == [
        ["JOB", "rate", "STATUS", "STEPS", "train", "eval/error", "BEST", "AT STEP"],
        ["w1/up", "1", "done", "7/7", "7", "3", "0", "4"],
        ["w2/up", "2", "stopped early", "6/7", "12", "8", "0", "2"],
    ]
    [job] = json.loads(outboard(team, "val", "-w", "w2", "--json").stdout)
    assert (job["best"]["step"], job["best"]["value"], job["stopped_early"]) == (2, 0, True)
    result = outboard(team, "val", "follow", "w2/up")
    assert result.output == "up: 6/7  stopped early  train=12  eval/error=8\n"
    assert result.exit_code == 0
