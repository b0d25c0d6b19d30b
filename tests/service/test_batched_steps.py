"""Steps that change nothing share runs, through a real server, and keep all of their promises."""

import time
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import outboard as ob
from support import kserve, onnx_models
from support.jobs import FOREVER
from support.proxy import Proxy
from support.servers import TeamServer


class Server(TeamServer):
    program = ("-m", "benchmarks.peers.threads_only")  # Inline steps would leave little to batch.

    def metrics(self):
        sockets = psutil.Process(self.process.pid).net_connections()
        ports = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
        (port,) = ports - {int(self.address.rpartition(":")[2])}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        sums = Counter()  # over each metric's labels
        for family in families:
            for sample in family.samples:
                sums[sample.name] += sample.value
        return sums

    def shared_runs(self):
        """Gives how many calls so far have been spared a run of their own."""
        values = self.metrics()
        return values["outboard_batch_size_sum"] - values["outboard_batch_size_count"]


@pytest.fixture(scope="module")
def team(tmp_path_factory, pytestconfig):
    with Server(tmp_path_factory.mktemp("data"), "--metrics", 0, cwd=pytestconfig.rootpath) as team:
        yield team


@pytest.fixture
def ws(team, request):
    return team.connect("ada").workspace(request.node.name)


def crowd(team, call, callers=32):
    """Calls with distinct numbers from many threads, until some have shared a run."""
    before = team.shared_runs()
    with ThreadPoolExecutor(callers) as threads:
        for start in range(0, 100 * callers, 2 * callers):
            list(threads.map(call, range(start, start + 2 * callers)))
            if team.shared_runs() > before + callers:
                return
    pytest.fail("the calls were not batched")


@pytest.mark.parametrize("user", ["ada", "bob"])
def test_two_hundred_callers_of_a_model_that_mixes_its_rows(team, ws, user, tmp_path):
    text = """mixing (float[n, 4] x) => (float[n, 4] y) {
        product = MatMul(x, w)
        kept = Dropout(product)
        y = Softmax<axis = 0>(kept)
    }"""
    w = onnx_models.normal(4, 4)
    ws.load_onnx(onnx_models.save(onnx_models.parse(text, w=w), tmp_path / "mixing.onnx"))
    team.token("bob")
    ws.share("bob", "read")
    model = team.connect(user).workspace(f"ada/{ws.name}").model("mixing")

    def call(seed):
        exp = np.exp((x := onnx_models.normal(2, 4, seed=seed)) @ w)
        np.testing.assert_allclose(model(x)["y"], exp / exp.sum(axis=0), atol=1e-5)

    crowd(team, call, 200)


def test_an_applications_requests_share_runs_and_name_their_version(team, ws):
    ws.feed("w", w := onnx_models.normal(4, 4))
    ws.function(lambda x: {"y": (x - x.mean(axis=0)) @ ws["w"]}).save("centre", w)
    token, name = team.token("shop", is_application=True), f"ada/{ws.name}/centre"
    ws.share("shop", "call")
    with kserve.Application(team.address, token) as shop:
        version = shop.version(name)

        def call(seed):
            x = onnx_models.normal(3, 4, seed=seed)
            answer = shop.send(kserve.request(name, {"x": x}))
            np.testing.assert_allclose(kserve.arrays(answer)["y"], (x - x.mean(0)) @ w, atol=1e-5)
            assert answer.model_version == version

        crowd(team, call)


def test_python_numbers_are_batched_and_stay_weak(team, ws):
    scale = ws.function(lambda x, factor, offset: x * factor + offset)

    def call(number):
        y = scale(np.ones(2, np.float16), number % 8 / 2, number % 5)
        assert (y.dtype, y[0]) == (np.float16, number % 8 / 2 + number % 5)

    crowd(team, call)


def test_each_call_has_its_own_gradient_or_its_own_error(team, ws):
    ws.feed("table", np.arange(12, dtype=np.float32).reshape(6, 2))
    gradient = ws.function(lambda i: ob.grad((ws["table"][i] ** 2).sum(), ws["table"]))

    def call(number):
        if (i := number % 8) < 6:
            np.testing.assert_equal(gradient(np.int64(i)).sum(), 8 * i + 2)
        else:
            with pytest.raises(ob.IndexOutOfRangeError, match=rf"\b{i}\b"):
                gradient(np.int64(i))

    crowd(team, call)


def test_callers_see_their_own_writes_and_whole_states_through_lost_answers(team, ws):
    ws.feed("a", 0)
    ws.feed("b", 0)
    with (
        Proxy(team.address, cut_chance=0.005) as proxy,
        ob.connect(proxy.address, team.token("ada")) as client,
    ):
        ws = client.workspace(ws.name)
        read = ws.function(lambda x: (x, ws["a"], ws["b"]))

        @ws.function
        def write():
            ws["a"] += 1
            ws["b"] -= 1
            return ws["a"]

        def call(number):
            written = write() if number % 8 == 0 else 0
            echo, a, b = read(np.int64(number))
            assert echo == number
            assert a == -b >= written

        crowd(team, call)


def count_up(n):
    return ob.while_loop(lambda i: i < n, lambda i: i + 1, ob.zeros((), np.int64))


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_call_that_only_reads_does_not_overtake_its_users_write(team, ws, is_queued):
    ws.feed("a", 0)
    team.token("bob")
    ws.share("bob", "write")
    read, bobs = ws.function(lambda: ws["a"] + 0), team.connect("bob").workspace(f"ada/{ws.name}")

    @ws.function(timeout=None if is_queued else 1)
    def write(n):
        ws["a"] += count_up(n)

    def until_sent(call, active):
        while team.metrics()["outboard_calls_active"] < active and not call.done():
            time.sleep(0.005)

    assert read() == 0
    with ThreadPoolExecutor(2) as threads:
        slow = bobs.function(count_up, timeout=1) if is_queued else write
        sent_at, first = time.monotonic(), threads.submit(slow, np.int64(2**60))
        until_sent(first, 1)
        if is_queued:
            until_sent(threads.submit(write, np.int64(5)), 2)
        assert read() == 5 * is_queued
        assert time.monotonic() - sent_at >= 1  # The first call ends only at its timeout.
        assert isinstance(first.exception(), ob.DeadlineError)


def test_a_served_function_keeps_its_timeout(team, ws):
    ws.function(lambda n: {"y": count_up(n)}, timeout=2).save("count", np.int64(1))
    with (
        kserve.Application(team.address, team.token("ada")) as application,
        pytest.raises(grpc.RpcError, match="did not end within 2 s") as failure,
    ):
        application.infer(f"{ws.name}/count", n=np.array(2**60))
    assert failure.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_step_that_turns_out_to_assign_is_applied_once(team, ws):
    ws.feed("total", 0)

    @ws.function
    def add_if_many(x):
        def add():
            ws["total"] += x[x > 0].sum()

        ob.cond(x[0] > 0, add, lambda: None)
        return x[0]

    add_if_many(np.array([0, 0]))
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(add_if_many, [np.array([k % 2, 2]) for k in range(64)]))
    assert ws.fetch("total") == 32 * 3


def test_a_seeded_function_draws_as_it_does_alone(team, ws):
    def draws(name, threads):
        other = team.connect("ada").workspace(name)
        other.seed(7)
        draw = other.function(lambda x: x + ob.random.normal(()))
        with ThreadPoolExecutor(threads) as pool:
            return sorted(pool.map(draw, np.zeros(48, np.float32)))

    assert draws("together", 16) == draws("alone", 1)


def test_calls_are_batched_beside_their_users_own_job(team, ws):
    ws.feed("w", np.zeros(2))

    @ws.function
    def train():
        ws["w"] += 1

    predict, job = ws.function(lambda x: ws["w"] + x), train.start(**FOREVER)
    seen = set()
    while len(seen) < 3:
        crowd(team, lambda number: seen.add(predict(np.float64(0))[0]))
    job.cancel()
