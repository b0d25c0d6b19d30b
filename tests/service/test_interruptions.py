"""A call that is cut short either changes nothing or says that it took effect."""

import concurrent.futures
import contextlib
import itertools
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import grpc
import numpy as np
import pytest

import outboard as ob
from outboard._src.transport import interruptions
from outboard.caffe2 import core
from outboard.caffe2 import workspace as caffe2
from outboard_protocol import wire
from outboard_protocol.v1 import service_pb2
from outboard_protocol.v1.clients_pb2 import Settlement, SettleRequest
from support import onnx_models, servers
from support.graphs import endless_loop, registered
from support.proxy import Ambush
from support.raw_calls import RawCalls

_names = (f"w{number}" for number in itertools.count())


class Scene(NamedTuple):
    """One workspace, as the client under test has it and as a direct one sees it."""

    client: ob.Client
    ws: ob.Workspace
    proxy: Ambush
    watcher: ob.Client
    seen: ob.Workspace


class Case(NamedTuple):
    call: Callable[[], object]
    has_happened: Callable[[], bool]
    needs_result: bool = False


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("data")) as server:
        server.token("bob")
        yield server


@contextlib.contextmanager
def staged(box, **options):
    name = next(_names)
    with (
        Ambush(box.address) as proxy,
        box.connect("ada") as watcher,
        ob.connect(proxy.address, box.token("ada"), **options) as client,
    ):
        seen = watcher.workspace(name)
        seen.feed("count", 0)
        yield Scene(client, client.workspace(name), proxy, watcher, seen)


@pytest.fixture
def scene(box):
    with staged(box) as scene:
        yield scene


@pytest.fixture
def interrupt():
    """Gives a function that has a signal handler raise in the test's thread, and waits for it."""
    thread, handled, errors = threading.get_ident(), threading.Semaphore(0), []

    def handler(*_):
        handled.release()
        raise errors.pop()

    def send(error=KeyboardInterrupt):
        errors.append(error)
        signal.pthread_kill(thread, signal.SIGINT)
        assert handled.acquire(timeout=30)

    inherited = signal.signal(signal.SIGINT, handler)
    yield send
    signal.signal(signal.SIGINT, inherited)


def incrementing(ws):
    @ws.function
    def increment():
        ws["count"] += 1
        return ws["count"]

    return increment


def cases(scene, folder):
    client, ws, _, watcher, seen = scene
    step, other = incrementing(ws), f"{ws.name}-other"

    def has_counted():
        return seen.fetch("count") != 0

    def after(prepare, case):
        prepare()
        return case

    def load():
        ws.load_onnx(onnx_models.save(onnx_models.dense(), folder / "dense.onnx"))

    return {
        "step": lambda: Case(step, has_counted),
        "map": lambda: Case(lambda: list(step.map([()])), has_counted),
        "eager": lambda: Case(lambda: ws.__setitem__("count", 1), has_counted),
        "feed": lambda: Case(lambda: ws.feed("count", 1), has_counted),
        "delete": lambda: Case(lambda: ws.delete("count"), lambda: "count" not in seen),
        "load_onnx": lambda: Case(load, seen.models),
        "save_function": lambda: Case(lambda: step.save("step"), seen.functions),
        "checkpoint": lambda: Case(lambda: ws.checkpoint("c"), seen.checkpoints),
        "restore": lambda: after(
            lambda: (seen.checkpoint("c"), seen.feed("count", 1)),
            Case(lambda: ws.restore("c"), lambda: not has_counted()),
        ),
        "delete_checkpoint": lambda: after(
            lambda: seen.checkpoint("c"),
            Case(lambda: ws.delete_checkpoint("c"), lambda: not seen.checkpoints()),
        ),
        "share": lambda: Case(lambda: ws.share("bob"), seen.grants),
        "fork": lambda: Case(lambda: ws.fork(other), lambda: other in watcher.workspaces(), True),
        "start": lambda: Case(lambda: step.start(steps=1), seen.jobs, True),
        "open": lambda: Case(
            lambda: client.workspace(other), lambda: other in watcher.workspaces(), True
        ),
        "delete_workspace": lambda: Case(
            lambda: client.delete_workspace(ws.name), lambda: ws.name not in watcher.workspaces()
        ),
    }


STEPS = ["step", "map", "eager"]
IN_ORDER = ["feed", "delete", "load_onnx", "save_function", "restore"]
OTHERS = ["checkpoint", "delete_checkpoint", "share", "fork", "start", "open", "delete_workspace"]


@contextlib.contextmanager
def kept_busy(box, ws):
    """Another client's endless step has the workspace, so that calls wait behind it."""
    with concurrent.futures.ThreadPoolExecutor() as threads, box.connect("ada") as other:
        start_endless_step(box, other.workspace(ws.name), threads)
        yield


def start_endless_step(box, ws, threads):
    running = threads.submit(registered(ws, endless_loop()))
    with raw_calls(box) as raw:
        while not raw.call("GetOverview", b"")[0].calls:
            time.sleep(0.01)
    return running


@contextlib.contextmanager
def raw_calls(box, workspace="unused"):
    with grpc.insecure_channel(box.address) as channel:
        yield RawCalls(channel, box.token("ada"), workspace, 30)


@pytest.mark.parametrize("kind", STEPS + IN_ORDER + OTHERS)
def test_ctrl_c_after_the_commit_says_that_the_call_took_effect(scene, tmp_path, interrupt, kind):
    case = cases(scene, tmp_path)[kind]()
    scene.proxy.condition, scene.proxy.strike = case.has_happened, interrupt
    with pytest.raises(KeyboardInterrupt, match="took effect all the same") as caught:
        case.call()
    assert (caught.type, ob.took_effect(caught.value)) == (KeyboardInterrupt, True)
    assert case.has_happened()


@pytest.mark.parametrize("kind", STEPS + IN_ORDER)
def test_ctrl_c_before_the_commit_changes_nothing(box, scene, tmp_path, interrupt, kind):
    case = cases(scene, tmp_path)[kind]()
    with kept_busy(box, scene.ws):
        threading.Timer(0.15, interrupt).start()
        with pytest.raises(KeyboardInterrupt) as caught:
            case.call()
    assert (ob.took_effect(caught.value), str(caught.value)) == (False, "")
    assert not case.has_happened()
    case.call()
    assert case.has_happened()


@pytest.mark.parametrize("kind", ["feed", "load_onnx", "checkpoint", "fork"])
def test_a_call_that_took_effect_is_no_deadline_error(box, tmp_path, kind):
    with staged(box) as scene:
        scene.ws._remote.timeout = 1
        case = cases(scene, tmp_path)[kind]()
        scene.proxy.condition, scene.proxy.strike = case.has_happened, lambda: time.sleep(1.1)
        with pytest.raises(ob.ResultLostError) if case.needs_result else contextlib.nullcontext():
            case.call()
        assert (scene.proxy.strike, bool(case.has_happened())) == (None, True)


def test_a_deadline_error_means_that_nothing_changed(box, scene):
    scene.ws._remote.timeout = 0.1
    with kept_busy(box, scene.ws), pytest.raises(ob.DeadlineError) as caught:
        scene.ws.feed("count", 1)
    assert (ob.took_effect(caught.value), scene.seen.fetch("count")) == (False, 0)


def test_any_exception_of_a_signal_handler_keeps_its_class_and_gains_a_note(scene, interrupt):
    scene.proxy.condition = lambda: scene.seen.fetch("count") == 1
    scene.proxy.strike = lambda: interrupt(SystemExit(3))
    with pytest.raises(SystemExit) as caught:
        incrementing(scene.ws)()
    assert (caught.value.code, ob.took_effect(caught.value)) == (3, True)
    assert caught.value.__notes__ == ["Outboard: the call took effect all the same"]


@pytest.mark.parametrize("kind", ["step", "feed"])
def test_the_client_works_after_ctrl_c_at_each_lock_of_grpcs(scene, interrupt, kind):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # The fixture restores it.
    step, count, scene.ws._remote.timeout = incrementing(scene.ws), 1, 10
    step()

    def interrupt_at(number):
        exits = itertools.count()

        def on_event(frame, event, _):
            caller = frame.f_back
            is_grpcs = "grpc" in caller.f_code.co_filename and caller.f_code.co_name != "__del__"
            is_an_exit = (event, frame.f_code.co_name) == ("call", "__exit__")
            if is_an_exit and is_grpcs and next(exits) == number:
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(on_event)

    for number in itertools.count():
        try:
            interrupt_at(number)
            step() if kind == "step" else scene.ws.feed("count", count + 1)
            break
        except KeyboardInterrupt as error:
            count += ob.took_effect(error)
        finally:
            sys.setprofile(None)
        assert scene.ws.fetch("count") == count
    assert number >= 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM, signal.SIGTERM])
def test_a_handlers_exception_waits_while_a_call_is_being_started(number):
    def handler(*_):
        raise TimeoutError

    def start():
        with interruptions.deferred():
            signal.raise_signal(number)
            started.append(True)

    inherited, started = signal.signal(number, handler), []
    try:
        with pytest.raises(TimeoutError):
            start()
        assert started
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, inherited)


@pytest.mark.parametrize("trouble", ["no server", "second ctrl-c"])
def test_an_outcome_that_cannot_be_learned_is_called_unknown(scene, interrupt, trouble):
    def strike():
        interrupt()
        if trouble == "no server":
            scene.proxy.__exit__()
        else:
            time.sleep(0.2)
            interrupt()

    scene.proxy.condition, scene.proxy.strike = lambda: scene.seen.fetch("count") == 1, strike
    with pytest.raises(KeyboardInterrupt, match="unknown whether") as caught:
        incrementing(scene.ws)()
    assert ob.took_effect(caught.value) is None


@pytest.mark.parametrize("how", ["ctrl-c", "deadline"])
def test_a_net_with_many_iterations_says_how_many_took_effect(scene, interrupt, how):
    net = core.Net("counting")
    net.Add(["count", "one"], "count")
    with caffe2.ClientGuard(scene.client), caffe2.WorkspaceGuard(scene.ws.name):
        caffe2.FeedBlob("one", np.array(1))
        caffe2.CreateNet(net)
        caffe2.RunNet(net)
        if how == "deadline":
            caffe2.current_remote().timeout = 0.3
        else:
            threading.Timer(0.3, interrupt).start()
        with pytest.raises(ob.DeadlineError if how == "deadline" else KeyboardInterrupt) as caught:
            caffe2.RunNet(net, num_iter=10**9)
        caffe2.current_remote().timeout = None
    runs = scene.seen.fetch("count") - 1
    assert ob.took_effect(caught.value)
    assert str(caught.value).endswith(f"{runs:,} of the call's 1,000,000,000 runs took effect")


def test_closing_from_another_thread_cancels_a_step_for_certain(box, scene):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        running = start_endless_step(box, scene.ws, threads)
        scene.client.close()
    assert isinstance(running.exception(), ob.CancelledError)
    assert (ob.took_effect(running.exception()), scene.seen.fetch("count")) == (False, 0)


def test_closing_during_calls_and_maps_loses_count_of_no_step(scene):
    step, steps = incrementing(scene.ws), incrementing(scene.ws).map(itertools.repeat(()))

    def calls():
        for done in itertools.count():
            try:
                step()
            except ob.Error as error:
                return done + ob.took_effect(error)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        callers, mapping = [threads.submit(calls) for _ in range(3)], threads.submit(list, steps)
        while steps.committed < 50:
            time.sleep(0.01)
        scene.client.close()
    assert isinstance(mapping.exception(), ob.Error)
    assert scene.seen.fetch("count") == steps.committed + sum(c.result() for c in callers)


def test_a_copy_that_arrives_after_its_call_was_settled_is_refused(box, scene):
    with raw_calls(box, scene.ws.name) as raw:
        (settlement,) = raw.call("Settle", SettleRequest(lane="late", number=2))
        assert settlement == Settlement(state=Settlement.STATE_FINAL)
        request = service_pb2.DeleteBlobRequest(name="count")
        with pytest.raises(ob.CancelledError):
            raw.call("DeleteBlob", request, metadata={wire.CALL_KEY: "late.2"})
        assert "count" in scene.seen
        raw.call("DeleteBlob", request, metadata={wire.CALL_KEY: "late.3"})
        (settlement,) = raw.call("Settle", SettleRequest(lane="late", number=3))
        assert settlement == Settlement(state=Settlement.STATE_FINAL, number=3, commits=1)


def test_a_server_does_not_vouch_for_calls_from_before_its_start(box):
    with raw_calls(box) as raw:
        (settlement,) = raw.call("Settle", SettleRequest(lane="old", number=1, age=1e6))
    assert settlement.state == Settlement.STATE_UNKNOWN
