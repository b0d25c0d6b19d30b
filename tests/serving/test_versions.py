"""A version stands for one graph with one set of weights, and a replacement is atomic."""

import contextlib
import subprocess
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import outboard as ob
from support import meters
from support.kserve import Application, arrays, request
from support.onnx_models import dense, dense_output, normal, parse, save
from support.servers import TeamServer

X = normal(3, 64)
ONES = np.ones((1, 64), np.float32)


def numbered(number, path):
    """A model that gives its number three times for ONES: from two blobs, and from its graph.

    Two numbers in a row share a graph, so some replacements change only the weights.
    """
    text = f"""m (float[n, 64] x) => (float[n, 64] a, float[n, 64] b, float pair) {{
        a = MatMul(x, u)
        b = MatMul(x, v)
        pair = Constant <value_float = {number // 2}.0> ()
    }}"""
    weights = np.eye(64, dtype=np.float32) * number
    return save(parse(text, u=weights, v=weights[::-1]), path / "m.onnx")


@contextlib.contextmanager
def under_load(application, name, callers=4):
    """Gives the numbers that each version has answered with, and a wait for a given number."""
    seen, changed, stop = defaultdict(set), threading.Condition(), threading.Event()

    def keep_calling():
        while not stop.is_set():
            answer = application.send(request(name, {"x": ONES}))
            outputs = arrays(answer)
            (number,) = {*outputs["a"].ravel(), *outputs["b"].ravel()}
            assert outputs["pair"] == number // 2
            with changed:
                seen[answer.model_version].add(number)
                changed.notify_all()

    def wait_for(number):
        with changed:
            assert changed.wait_for(lambda: {number} in seen.values(), 30)

    with ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(keep_calling) for _ in range(callers)]
        try:
            yield seen, wait_for
        finally:
            stop.set()
            for call in calls:
                call.result()


@pytest.mark.parametrize("how", ["model", "function", "training"])
def test_100_replacements_under_load_give_no_error_and_no_mixed_answer(shop, served, tmp_path, how):
    served.feed("u", np.float32(0))
    served.feed("v", np.float32(0))

    @served.function
    def train():
        served["u"] += 1
        served["v"] += 1

    def from_blobs(x):
        return {"a": x * served["u"], "b": x * served["v"], "pair": served["u"] // 2}

    def replace(number):
        def from_constants(x):
            return {"a": x * number, "b": x + number - 1, "pair": x.max() * (number // 2)}

        if how == "model":
            served.load_onnx(numbered(number, tmp_path), replace=True)
        elif how == "function" or not number:
            served.function(from_constants if how == "function" else from_blobs).save("m", ONES)
        else:
            train()

    replace(0)
    with under_load(shop, f"ada/{served.name}/m") as (seen, wait_for):
        for number in range(1, 101):
            replace(number)
            if number % 5 == 0:  # The others follow each other while calls are on their way.
                wait_for(number)
    assert all(len(numbers) == 1 for numbers in seen.values())
    assert len(set().union(*seen.values())) == len(seen) >= 20


def test_a_version_follows_the_weights_that_are_read_and_nothing_else(shop, served, tmp_path):
    model = served.load_onnx(save(dense(), tmp_path / "dense.onnx"))
    served.function(lambda x: model(x)["y"] * 2).save("twice", X)
    names = [f"ada/{served.name}/{name}" for name in ("dense", "twice")]

    def versions():
        answered = [shop.send(request(name, {"x": X})).model_version for name in names]
        assert answered == [shop.version(name) for name in names]
        return set(answered)

    first = versions()
    served.checkpoint("first")
    served.feed("unrelated", X)
    assert versions() == first
    served.feed("dense/w", normal(64, 32))
    fed = versions()
    served.load_onnx(save(dense(seed=5), tmp_path / "dense.onnx"), replace=True)
    assert len(first | fed | versions()) == 6
    np.testing.assert_allclose(
        shop.infer(names[1], x=X)["output"], 2 * dense_output(X, 5), atol=1e-5
    )
    served.restore("first")
    assert versions() == first


def test_a_version_follows_the_blobs_of_other_workspaces(ada, owner, served):
    table = ada.workspace(f"{served.name}-table")
    table.feed("t", np.float32(1))
    served.function(lambda x: x * table["t"]).save("f", X)
    name, seen = f"{served.name}/f", []
    for value in (2, 3):
        table.feed("t", np.float32(value))
        answer = owner.send(request(name, {"x": X}))
        np.testing.assert_array_equal(arrays(answer)["output"], X * value)
        assert answer.model_version == owner.version(name) not in seen
        seen.append(answer.model_version)


def test_only_the_current_version_can_be_asked_for(shop, served, tmp_path):
    served.load_onnx(numbered(1, tmp_path))
    name = f"ada/{served.name}/m"
    pinned = request(name, {"x": ONES}, model_version=shop.version(name))
    assert shop.send(pinned).model_version == pinned.model_version
    assert shop.call("ModelReady", name=name, version=pinned.model_version).ready
    served.feed("m/u", np.eye(64, dtype=np.float32))
    assert shop.refusal(pinned)[0] == "NOT_FOUND"
    served.load_onnx(save(dense(), tmp_path / "m.onnx"), replace=True)
    status, text = shop.refusal(pinned)
    assert status == "NOT_FOUND"
    assert shop.version(name) in text


def test_a_function_is_stale_once_its_model_has_another_graph(owner, served, tmp_path):
    model = served.load_onnx(numbered(1, tmp_path))
    served.function(lambda x: model(x)["a"]).save("f", ONES)
    served.load_onnx(numbered(2, tmp_path), replace=True)
    status, text = owner.refusal(request(name := f"{served.name}/f", {"x": ONES}))
    assert (status, text) == ("FAILED_PRECONDITION", "the model 'm' has been replaced or deleted")
    assert not owner.call("ModelReady", name=name).ready


def test_a_function_keeps_the_functions_that_it_copied_and_follows_a_growing_blob(owner, served):
    served.feed("rows", X)
    served.function(lambda x: x @ served["rows"].T).save("inner", X)
    inner = served.load_function("inner")
    served.function(lambda x: inner(x) + 1).save("outer", X)
    served.function(lambda x: x).save("inner", X)
    np.testing.assert_allclose(
        owner.infer(f"{served.name}/outer", x=X)["output"], X @ X.T + 1, atol=1e-4
    )
    served.function(lambda x: x @ served["rows"].T).save("inner", X)
    served.feed("rows", rows := normal(5, 64))
    answer = owner.infer(f"{served.name}/inner", x=X)["output"]
    np.testing.assert_allclose(answer, X @ rows.T, atol=1e-4)


def test_a_version_outlasts_a_restart_and_a_lost_one_is_never_used_again(tmp_path):
    with TeamServer(tmp_path / "data") as team:
        ws = team.connect("ada").workspace("w")
        ws.load_onnx(save(dense(), tmp_path / "dense.onnx"))
        ws.save()

        def version():
            with Application(team.address, team.token("ada")) as application:
                return application.send(request("w/dense", {"x": X})).model_version

        saved = version()
        team.kill()
        team.start()
        assert version() == saved
        ws.feed("dense/w", normal(64, 32, seed=1))
        unsaved = version()
        team.kill()
        team.start()
        team.connect("ada").workspace("w").feed("dense/w", normal(64, 32, seed=2))
        assert version() not in (saved, unsaved)


def test_no_crash_undoes_a_replacement_or_a_deletion(tmp_path):
    np.savez(tmp_path / "weights.npz", **{"m/u": 7 * np.eye(64, dtype=np.float32)})
    changes = {
        "model": lambda ws: ws.load_onnx(numbered(2, tmp_path), replace=True),
        "weights": lambda ws: ws.feed_file(tmp_path / "weights.npz"),
        "function": lambda ws: ws.function(lambda x: x * 2).save("f", ONES),
        "no-model": lambda ws: ws.delete_model("m"),
        "no-function": lambda ws: ws.delete_function("f"),
    }

    def answers():
        with Application(team.address, team.token("ada")) as application:
            return {
                name: application.send(request(name, {"x": ONES}))
                for name in (f"{workspace}/{each}" for workspace in changes for each in "mf")
                if application.call("ModelReady", name=name).ready
            }

    with TeamServer(tmp_path / "data") as team:
        client = team.connect("ada")
        for name, change in changes.items():
            ws = client.workspace(name)
            ws.load_onnx(numbered(1, tmp_path))
            ws.function(lambda x: -x).save("f", ONES)
            ws.save()
            change(ws)
        before = answers()
        team.kill()
        team.start()
        assert answers() == before
        assert len(before) == 8


def test_a_replacement_that_the_disk_refuses_changes_nothing(tmp_path):
    with TeamServer(tmp_path / "data", stderr=subprocess.DEVNULL) as team:
        ws = team.connect("ada").workspace("w")
        model = ws.load_onnx(first := numbered(1, tmp_path))
        with meters.full_disk(team):
            ws.load_onnx(first)  # This changes nothing, so it writes nothing.
            with pytest.raises(ob.StorageError):
                ws.load_onnx(numbered(2, tmp_path), replace=True)
        np.testing.assert_array_equal(model(ONES)["a"], ONES)


@pytest.mark.parametrize("route", ["direct", "nested", "foreign", "foreign and nested"])
def test_a_function_never_mixes_old_small_constants_with_new_weights(
    ada, owner, served, tmp_path, route
):
    home = ada.workspace(f"{served.name}-home") if "foreign" in route else served

    def export(number):
        text = "m (float[n, 64] x) => (y) { h = Div(x, spread) y = MatMul(h, w) }"
        stored = {"spread": ONES[0] * number, "w": np.eye(64, dtype=np.float32) * number**2}
        return home.load_onnx(save(parse(text, **stored), tmp_path / "m.onnx"), replace=True)

    def save_functions():
        if "nested" in route:
            home.function(lambda x: model(x)).save("inner", ONES)
        inner = home.load_function("inner") if "nested" in route else model
        served.function(lambda x: inner(x)).save("f", ONES)

    model, name = export(1), f"{served.name}/f"
    save_functions()
    np.testing.assert_array_equal(owner.infer(name, x=ONES)["y"], ONES)
    export(2)
    status, text = owner.refusal(request(name, {"x": ONES}))
    assert status == "FAILED_PRECONDITION"
    assert "'m' has been replaced" in text
    with pytest.raises(ob.StaleGraphError):
        served.load_function("f")(ONES)
    save_functions()
    np.testing.assert_array_equal(owner.infer(name, x=ONES)["y"], 2 * ONES)
