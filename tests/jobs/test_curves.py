"""Curves from Python: their names and values, plots, TensorBoard's event files and CSV."""

import csv
import io
import math
import sys

import numpy as np
import pytest

import outboard as ob
from outboard._src.curves.scalars import points
from outboard._src.job_history import Entry
from support.jobs import counter, eventually
from support.servers import need_module, run_python


@pytest.fixture(scope="module")
def ada(team):
    return team.connect("ada")


@pytest.fixture
def ws(ada, request):
    return ada.workspace(request.node.name[:40])


@pytest.fixture
def pyplot():
    need_module("matplotlib").use("agg")
    yield (module := need_module("matplotlib.pyplot"))
    module.close("all")


def decay(ws, name, rate=0.5, steps=4, key="loss", note=None, **options):
    """A finished job whose curve `key` is rate, rate**2 and so on."""
    ws.feed("x", np.float32(1))

    @ws.function
    def step(rate, note):
        ws["x"] = ws["x"] * rate
        return {key: ws["x"], "weights": ob.ones(3)}

    return step.start(rate, note, steps=steps, name=name, **options).wait()


def read_runs(folder):
    """What TensorBoard's own reader finds under a folder, with nothing sampled or purged."""
    module = need_module("tensorboard.backend.event_processing.event_multiplexer")
    reader = module.EventMultiplexer(size_guidance={"scalars": 0}, purge_orphaned_data=False)
    return reader.AddRunsFromDirectory(str(folder)).Reload()


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (np.array(0.5, np.float32), {"train": 0.5}),
        (np.array(1.5, ob.bfloat16), {"train": 1.5}),
        (np.array([[-np.inf]], np.float16), {"train": -math.inf}),
        ((np.array(True), np.ones(2), np.array(2**62 + 1)), {"train/0": 1, "train/2": 2**62 + 1}),
        ({"a": [{"b": np.array(2.0)}, None, "text", 3]}, {"train/a/0/b": 2.0, "train/a/3": 3}),
        ({1: np.array(1), "1": np.array(2)}, {"train/1": 1, "train/1'": 2}),
        ({"a\x1b\n": np.array(1)}, {"train/a\\x1b\\n": 1}),
    ],
)
def test_the_scalars_of_a_result(result, expected):
    [point] = points([Entry(3, 1.0, result)])
    assert repr(point.values) == repr(expected)


def test_a_plot_has_a_panel_for_each_curve_and_a_line_for_each_job(ada, ws, pyplot):
    other = ada.workspace("other")
    jobs = [decay(ws, "a"), decay(other, "a", 2.0), decay(ws, "b", 3.0, 1, key="size")]
    figure = ob.plot(jobs[0], jobs[1:], jobs[0])
    assert {
        panel.get_title(): {line.get_label(): line.get_xydata().tolist() for line in panel.lines}
        for panel in figure.axes
    } == {
        "train/loss": {
            f"{ws.name}/a": [[n, 0.5**n] for n in range(1, 5)],
            "other/a": [[n, 2**n] for n in range(1, 5)],
        },
        "train/size": {"b": [[1, 3]]},
    }
    colours = [line.get_color() for panel in figure.axes for line in panel.lines]
    assert colours == [key.get_color() for key in figure.legends[0].legend_handles]
    assert len(set(colours)) == 3


def test_a_plot_draws_names_as_they_are_and_survives_divergence(ws, pyplot):
    names = ["_private", r"$\nonsense{$"]
    figure = ob.plot(decay(ws, name, 1e20, key="$a^^b$") for name in names)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == names
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(drawn := io.StringIO(), format="svg")
    assert all(f">{text}<" in drawn.getvalue() for text in [*names, "train/$a^^b$"])


def test_a_figure_that_a_notebook_has_shown_is_not_shown_again(ws, pyplot, monkeypatch):
    monkeypatch.setattr(pyplot, "get_backend", lambda: "module://matplotlib_inline.backend_inline")
    figure = ob.plot(decay(ws, "a"))
    assert pyplot.get_fignums() == [figure.number]
    assert figure._repr_html_() is None
    assert pyplot.get_fignums() == []


def test_a_job_shows_itself_in_a_notebook(ws):
    page = decay(ws, "<b>", 0.25, note="<script>")._repr_html_()
    assert all(text in page for text in ["&lt;b&gt;", "done", "4 of 4", "0.25", "&lt;script&gt;"])


def test_refusals(ws, pyplot, tmp_path):
    with pytest.raises(ob.InvalidArgumentError, match="a curve needs a scalar"):
        ob.plot(ws.function(lambda: ob.ones(2)).start(steps=2).wait())
    for wrong in ([], "a", [None], ws):
        with pytest.raises(ob.InvalidArgumentError, match="expected one or more jobs"):
            ob.plot(wrong)
    assert pyplot.get_fignums() == []
    job = decay(ws, "a")
    with pytest.raises(ob.InvalidArgumentError, match="give a folder"):
        ob.export_curves(job)
    ob.export_curves(job, csv=(file := tmp_path / "new" / "folder" / "a.csv"))
    assert len(read_csv(file)) == 4
    with pytest.raises(ob.InvalidArgumentError, match="cannot write"):
        ob.export_curves(job, csv=file / "b.csv")


def test_the_optional_packages_are_optional(ws, monkeypatch, tmp_path):
    code = "import sys, outboard.cli; print({'matplotlib', 'tensorboardX'} & {*sys.modules})"
    assert run_python(code) == "set()\n"
    job = decay(ws, "a")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    for use in (ob.plot, lambda job: ob.export_curves(job, tensorboard=tmp_path)):
        with pytest.raises(ob.UnsupportedError, match=r"pip install '\.\[curves\]'"):
            use(job)
    ob.export_curves(job, csv=tmp_path / "a.csv")
    assert len(read_csv(tmp_path / "a.csv")) == 4


def test_tensorboard_reads_the_export(ws, tmp_path):
    jobs = {0.5: decay(ws, "a", steps=7, every=3), 2.0: decay(ws, "a", 2.0, 7, every=3)}
    ob.export_curves(jobs.values(), tensorboard=tmp_path)
    reader = read_runs(tmp_path)
    assert len(reader.Runs()) == 2
    for rate, job in jobs.items():
        events = reader.Scalars(f"{ws.name}/a-{job.id}", "train/loss")
        assert [(e.step, e.value) for e in events] == [(n, rate**n) for n in (3, 6, 7)]
        assert [e.wall_time for e in events] == [entry.time for entry in job.history()]


def test_a_later_export_adds_only_new_points_and_leaves_other_files(ws, tmp_path):
    job = counter(ws).start(name="n", steps=10**7, every=20)
    eventually(job.history)
    ob.export_curves(job, tensorboard=tmp_path)
    open_reader = read_runs(tmp_path)
    [run] = open_reader.Runs()
    exported = len(open_reader.Scalars(run, "train"))
    (theirs := tmp_path / run / "notes").write_text("mine")
    eventually(lambda: len(job.history()) > exported)
    job.cancel()
    ob.export_curves(job, tensorboard=tmp_path)
    for reader in (open_reader.Reload(), read_runs(tmp_path)):
        assert [e.step for e in reader.Scalars(run, "train")] == [e.step for e in job.history()]
    assert theirs.read_text() == "mine"


def test_names_stay_inside_the_folder_and_apart(ada, tmp_path, monkeypatch):
    names = ["../../x", "/etc/x", "..", "a\\b\x1b\0", "\U00020000" * 64]
    jobs = [decay(ada.workspace(".."), name, steps=1) for name in names]
    jobs += [decay(ada.workspace(name), "a", steps=1) for name in ("a:b", "a?b", ".")]
    monkeypatch.chdir(tmp_path)
    ob.export_curves(jobs, tensorboard="s3:out")
    assert [path.name for path in tmp_path.iterdir()] == ["s3:out"]
    runs = read_runs(tmp_path / "s3:out").Runs()
    assert len(runs) == len(jobs)
    assert all(run.count("/") == 1 and run.isprintable() for run in runs)


def test_numbers_come_back_as_they_were(ws, tmp_path):
    values = [0.1 + 0.2, -1e300, 5e-324, math.inf, math.nan, 2**62 + 1, np.float32(0.1), True]
    job = ws.function(lambda x: x).start(tuple(map(np.array, values)), steps=1).wait()
    ob.export_curves(job, tensorboard=tmp_path, csv=tmp_path / "a.csv")
    [row] = read_csv(tmp_path / "a.csv")
    cells = [row[f"train/{i}"] for i in range(len(values))]
    np.testing.assert_array_equal(np.array(cells, float), np.array(values, float))
    assert (int(cells[5]), row["step"]) == (2**62 + 1, "1")
    assert float(row["time"]) == job.history()[0].time
    reader, run = read_runs(tmp_path), f"{ws.name}/{job.id}"
    with np.errstate(over="ignore"):
        narrow = np.array(values, float).astype(np.float32)
    read = [reader.Scalars(run, f"train/{i}")[0].value for i in range(len(values))]
    np.testing.assert_array_equal(read, narrow)


@pytest.mark.parametrize("text", ["=1+1", "+a", "-a", "@a", " =a", "\t=a", 'a",=b\r\n=c'])
def test_no_cell_is_a_formula(ada, tmp_path, text):
    ws = ada.workspace("=SUM(A1)")
    ob.export_curves(decay(ws, text, -0.5, 1, key=text, note=text), csv=tmp_path / "a.csv")
    [row] = read_csv(tmp_path / "a.csv")
    assert row.pop("arguments/rate") == row.pop(list(row)[4]) == "-0.5"
    assert all(cell.isprintable() and cell.strip()[0] not in "=+-@" for cell in row.values())
    assert row["workspace"] == "'=SUM(A1)"


def test_evaluations_are_curves_of_their_own(ws, tmp_path):
    evaluate = ws.function(lambda: {"loss": -ws["x"]})
    job = decay(ws, "a", steps=5, evaluate=evaluate, evaluate_every=2, keep_best=True)
    ob.export_curves(job, tensorboard=tmp_path, csv=tmp_path / "a.csv")
    reader, run = read_runs(tmp_path), f"{ws.name}/a-{job.id}"
    assert [e.step for e in reader.Scalars(run, "train/loss")] == [1, 2, 3, 4, 5]
    evaluated = [(e.step, e.value) for e in reader.Scalars(run, "eval/loss")]
    assert evaluated == [(n, -(0.5**n)) for n in (2, 4, 5)]
    cells = [row["eval/loss"] for row in read_csv(tmp_path / "a.csv")]
    assert cells == ["", "-0.25", "", "-0.0625", "-0.03125"]
    assert "-0.25 at step 2" in job._repr_html_()
