"""The table and the trace."""

import dataclasses
import html.parser
import itertools
import json

import numpy as np
import pytest

import outboard as ob
from outboard_kernels.backend import Timing
from outboard_kernels.program import Instruction, Program, Spec
from outboard_server.execution.profiling import recorder

X = np.ones((16, 16), np.float32)


@pytest.fixture(scope="module")
def ws(team):
    return team.connect("ada").workspace("shown")


@pytest.fixture(scope="module")
def profile(ws):
    return ws.function(lambda x: ob.softmax(ob.exp(x)[x.sum(axis=1) > 0] @ x)).profile(X)


@pytest.fixture
def tracks(tmp_path):
    """Gives a profile's slices by the name of their track, having checked the trace's form."""

    def read(profile):
        profile.save(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        assert {event["ph"] for event in events} == {"M", "X", "C"}
        names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        found = {
            name: [e for e in events if (e["ph"], e["tid"]) == ("X", tid)]
            for tid, name in names.items()
        }
        for slices in found.values():  # Perfetto cannot place slices that overlap
            assert all(a["ts"] <= end(a) <= b["ts"] for a, b in itertools.pairwise(slices))
        return found

    return read


def end(event):
    return event["ts"] + event["dur"]


def html_parts(page):
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(page)
    return tags, texts


def test_the_table_has_each_part_and_row_in_order(profile):
    names = ["wire", "queue", "host", "device", *(row.operator for row in profile.rows())]
    first_words = [line.split()[0] for line in str(profile).splitlines() if line]
    assert [word for word in first_words if word in names] == names
    assert [text for text in html_parts(profile._repr_html_())[1] if text in names] == names


def test_rows_past_the_limit_are_added_up(profile):
    slowest, *others = profile.rows("operator")
    lines = profile.table("operator", limit=1).split("\n\n")[2].splitlines()
    assert lines[1].startswith(slowest.operator)
    assert lines[2].startswith(f"({len(others)} more)")
    assert lines[2].split()[5] == str(sum(row.kernels for row in others))
    assert len(lines) == 3


def test_the_trace_has_each_kernel_within_its_stretch(profile, tracks):
    step, kernels = tracks(profile).values()
    assert all(end(a) == b["ts"] for a, b in itertools.pairwise(step))
    assert (step[0]["name"], step[-1]["name"]) == ("wire", "wire")
    assert step[0]["dur"] + step[-1]["dur"] == pytest.approx(1e6 * profile.seconds.wire, abs=1)
    stretches = [event for event in step if event["name"] == "device"]
    assert len(stretches) == profile.stretches == 2
    assert all(any(s["ts"] <= k["ts"] <= end(k) <= end(s) for s in stretches) for k in kernels)
    for row in profile.rows():
        own = [k for k in kernels if k["args"]["operators"] == [f"{row.operator} at {row.source}"]]
        assert len(own) == row.kernels
        assert sum(k["dur"] for k in own) == pytest.approx(1e6 * row.seconds, abs=len(own) / 4)


def test_a_long_loop_has_a_bounded_trace_and_whole_rows(ws, tracks):
    def body(n, x):
        for _ in range(100):
            x = ob.sin(x)
        return n - 1, x[x[:, 0] < 9]  # The mask makes each trip a segment, with its own events.

    trips = recorder.MAX_EVENTS // 100 + 50
    loop = ws.function(lambda n, x: ob.while_loop(lambda n, x: n > 0, body, (n, x)))
    profile = loop.profile(np.int64(trips), X)
    assert sum(row.kernels for row in profile.rows() if row.operator == "Sin") >= 100 * trips
    step, kernels = tracks(profile).values()
    assert len(step) + len(kernels) == recorder.MAX_EVENTS + 3
    assert [event["name"] for event in step[-2:]] == ["not recorded", "wire"]


@pytest.mark.parametrize("name", ["<b>[red]x at y", '"}]\\', "\x1b[2J\n", "模型"])
def test_names_stay_text(ws, tracks, name):
    def body(x):
        return ob.exp(x)

    body.__name__, body.__code__ = name, body.__code__.replace(co_filename=name, co_firstlineno=1)
    profile = ws.function(body).profile(X)
    title, source = (text if name.isprintable() else repr(text) for text in (name, f"{name}:2"))
    assert [row[:2] for row in profile.rows()] == [("Exp", source)]
    assert all(line.isprintable() for line in str(profile).split("\n"))
    assert str(profile).startswith(f"{title} on cpu")
    assert source in str(profile)
    tags, texts = html_parts(profile._repr_html_())
    assert (tags, source in texts) == ({"div", "p", "table", "tr", "th", "td"}, True)
    assert tracks(profile)["kernels"][0]["args"]["operators"] == [f"Exp at {source}"]


class Fusing:
    """An executable that computes `x @ x + x` in one kernel."""

    SPEC = Spec(X.dtype, X.shape)
    PROGRAM = Program(
        (
            Instruction("feed", (), (("index", 0),), SPEC),
            Instruction("matmul", (0, 0), (), SPEC, "MatMul at a.py:1"),
            Instruction("add", (1, 0), (), SPEC, "Add at a.py:2"),
        ),
        stores=(),
        fetches=(2,),
    )
    peak_bytes = 2 * X.nbytes

    def run(self, arguments, replaced, checkpoint, timings):
        timings += [
            Timing((), "copy in", 0.5, 1024, 1024),
            Timing((1, 2), "cuBLAS", 17, 1024, 2048),
        ]
        return [], []


def test_a_fused_kernel_is_shared_by_work_and_says_so(profile, tracks):
    record = recorder.Recorder(True, lambda nbytes: None)
    record.run("cuda:0", Fusing.PROGRAM, Fusing(), [X], [], lambda: None)
    fused = dataclasses.replace(profile, _timed=record.finish())
    assert fused.rows() == [
        ("MatMul", "a.py:1", 16, 1, True, 0, 2048),  # 16 products for each addition
        ("Add", "a.py:2", 1, 1, True, 1024, 2048),
        ("copy in", "", 0.5, 1, False, 1024, 1024),
    ]
    assert "~16.00 s" in str(fused)
    copy, kernel = tracks(fused)["kernels"]
    assert (copy["name"], kernel["name"]) == ("copy in", "MatMul + Add")
    assert kernel["args"]["operators"] == ["MatMul at a.py:1", "Add at a.py:2"]


@pytest.mark.parametrize("length", [50, 100, 200, 400])
def test_a_step_that_is_brief_until_it_is_timed_is_counted_once(ws, length):
    def chain(x):
        for _ in range(length):
            x = ob.sin(x)
        return x

    profile = ws.function(chain).profile(X[0])
    assert (profile.stretches, [row.kernels for row in profile.rows()]) == (1, [length])
