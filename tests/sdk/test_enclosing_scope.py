"""A function follows the Python values that it reads, and shares no result between calls."""

import argparse
import collections
import cProfile
import dataclasses
import functools
import gc
import importlib.util
import sys
import types
import weakref

import numpy as np
import pytest

import outboard as ob
from outboard._src.tracing.trace import Trace

X = np.array([1.0, 2.0], np.float32)
RATE = 2.0
COUNT = 0


@pytest.fixture(scope="module")
def client():
    """All of this happens in the client, so one device is enough."""
    with ob.embedded(device="cpu") as embedded:
        yield embedded


@pytest.fixture
def traces(monkeypatch):
    """Grows by one with each trace."""
    made, finish = [], Trace.finish
    monkeypatch.setattr(Trace, "finish", lambda *args: made.append(1) or finish(*args))
    return made


def times_rate(x):
    return x * RATE


class Scale:
    training = True

    def __init__(self, factor=2.0):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor if self.training else x

    @property
    def doubled(self):
        return 2 * self.factor


class Shifted(Scale):
    def __call__(self, x):
        return super().__call__(x) + 0


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 2.0


class AttributeDict(dict):
    __getattr__ = dict.__getitem__
    __setattr__ = dict.__setitem__


class Forwarding:
    def __init__(self):
        vars(self)["values"] = {"factor": 2.0}

    def __getattr__(self, name):
        return self.values[name]

    def __setattr__(self, name, value):
        self.values[name] = value


def through_a_local(x, config):
    alias = config
    return x * alias.factor


def in_a_loop(x, config):
    for each in types.SimpleNamespace(all=[config, Scale(1.0)]).all:
        x = each(x)
    return x


def follows(ws, body, change):
    """Plain Python on arrays is the reference."""
    function = ws.function(body)
    before = function(X)
    np.testing.assert_array_equal(before, body(X))
    change()
    assert not np.array_equal(before, body(X))
    np.testing.assert_array_equal(function(X), body(X))


@pytest.mark.parametrize(
    "body",
    [
        times_rate,
        lambda x: times_rate(x),
        lambda x: sum(x * RATE for _ in range(2)),
        functools.partial(times_rate),
    ],
)
def test_a_global(ws, body, monkeypatch):
    follows(ws, body, lambda: monkeypatch.setitem(globals(), "RATE", 3.0))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (2.0, 0.01),
        (2, 3),
        (True, False),
        (np.float32(2), np.float32(3)),
        (np.ones(2, np.float32), np.zeros(2, np.float32)),
        (np.ones((2000, 2), np.float32), np.zeros((2000, 2), np.float32)),
        ([1.0, 2.0], [3.0, 4.0]),
        ((1.0, 2.0), (3.0, 4.0)),
    ],
)
def test_a_variable_of_a_closure(ws, old, new):
    def change():
        nonlocal old
        old = new

    follows(ws, lambda x: x * np.asarray(old, np.float32), change)


@pytest.mark.parametrize(
    "make",
    [
        Scale,
        Slotted,
        Forwarding,
        lambda: types.SimpleNamespace(factor=2.0),
        lambda: argparse.Namespace(factor=2.0),
        lambda: AttributeDict(factor=2.0),
        lambda: type("Config", (), {"factor": 2.0}),
    ],
)
def test_an_attribute_of_any_kind_of_object(ws, make):
    config = make()
    follows(ws, lambda x: x * config.factor, lambda: setattr(config, "factor", 3.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, config: config(x),
        lambda x, config: x * config.doubled,
        lambda x, config: x * getattr(config, "factor", 1.0),
        lambda x, config: sum([x * config.factor for _ in range(2)]),
        through_a_local,
        in_a_loop,
    ],
)
def test_an_attribute_however_it_is_reached(ws, use):
    config = Shifted()
    follows(ws, lambda x: use(x, config), lambda: setattr(config, "factor", 3.0))


def test_items_and_contents(ws):
    config, rates, mask = {"optimizer": {"lr": 2.0}}, [1.0, 2.0], np.ones(2, np.float32)
    inner = config["optimizer"]
    follows(ws, lambda x: x * config["optimizer"]["lr"], lambda: inner.update(lr=3.0))
    follows(ws, lambda x: x * config.get("gain", 1.0), lambda: config.update(gain=2.0))
    follows(ws, lambda x: x * sum(inner.values()), lambda: inner.update(lr=4.0))
    follows(ws, lambda x: x * rates[-1], lambda: rates.append(5.0))
    follows(ws, lambda x: x * sum(rates), rates.pop)
    follows(ws, lambda x: x * mask, lambda: mask.fill(3))


def test_each_object_of_a_list(ws):
    layers = [Scale(), Scale(), Scale()]

    def loop(x):
        for layer in layers:
            x = x * layer.factor
        return x

    def change():
        layers[0].factor += 1

    follows(ws, loop, change)
    follows(ws, lambda x: sum([x * layer.factor for layer in layers]), change)
    follows(ws, lambda x: x * layers[len(x) - 2].factor, change)


def test_the_layers_of_a_sequential(ws):
    model = ob.nn.Sequential(Scale(), Scale())
    follows(ws, model, lambda: setattr(model[0], "factor", 3.0))
    follows(ws, model, lambda: model.layers.append(Scale()))
    follows(ws, lambda x: model[-1](x), lambda: model.layers.append(Scale(5.0)))


def test_a_helper_or_an_object_that_is_replaced(ws):
    helper, Config = Scale(), collections.namedtuple("Config", "factor")
    config = Config(2.0)

    def replace():
        nonlocal helper, config
        helper, config = (
            times_rate if isinstance(helper, Scale) else None,
            Config(config.factor + 1),
        )

    helper.factor = 5.0
    follows(ws, lambda x: helper(x), replace)
    follows(ws, lambda x: helper(x) if helper else x, replace)
    follows(ws, lambda x: x * config.factor, replace)


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_module_of_the_users(ws, tmp_path, folder):
    (file := tmp_path / folder / "settings.py").parent.mkdir()
    file.write_text("rate = 2.0\ndef scale(x):\n    return x * rate\n")
    spec = importlib.util.spec_from_file_location("settings", file)
    spec.loader.exec_module(settings := importlib.util.module_from_spec(spec))
    follows(ws, settings.scale, lambda: setattr(settings, "rate", 3.0))
    if folder == "project":
        follows(ws, lambda x: settings.scale(x), lambda: setattr(settings, "rate", 4.0))
        follows(ws, lambda x: x * settings.rate, lambda: setattr(settings, "rate", 5.0))


def test_a_flag_of_self_goes_back_and_forth_with_two_traces(ws, traces):
    class Net(Scale):
        step = ws.function(Scale.__call__)

    net, other = Net(), Net(3.0)
    for training in [True, False] * 3:
        assert net.step(X).tolist() == ([2, 4] if net.training else [1, 2])
        net.training = not training
    assert len(traces) == 2
    assert other.step(X).tolist() == [3, 6]


def test_branches_nested_functions_and_eager_tensors(ws):
    scale, weight = Scale(), ws.tensor(X)
    inner = ws.function(scale)
    function = ws.function(lambda x: ob.cond(x[0] > 0, inner, lambda x: x, x) * weight)
    assert function(X).tolist() == [2, 8]
    scale.factor = 1.0
    assert function(X).tolist() == [1, 4]
    weight = weight * 10
    assert function(X).tolist() == [10, 40]
    gradient = ws.function(lambda: weight.grad + 0)
    weight.requires_grad = True
    for expected in ([1, 1], [2, 2]):
        weight.sum().backward()
        assert gradient().tolist() == expected


def test_map_jobs_and_saving_take_the_present_value(ws):
    scale = Scale()
    function = ws.function(scale)

    def batches():
        for scale.factor in (1.0, 1.0, 2.0, 3.0):
            yield X

    assert [y[0] for y in function.map(batches())] == [1, 1, 2, 3]
    scale.factor = 4.0
    assert function.start(X, steps=1).wait().results()[0][0] == 4
    scale.factor = 5.0
    function.save("scale", X)
    assert ws.load_function("scale")(X)[0] == 5


def test_only_a_real_change_traces_again(ws, traces):
    config, history = {"lr": 0.5, "epoch": 0, "bound": float("nan")}, []
    scale = Scale()

    @ws.function
    def step(x):
        history.append("traced")
        return Scale(config["lr"])(scale(x)), config["bound"]

    for epoch in range(3):
        config.update(lr=float("0.5"), epoch=epoch, bound=float("nan"))
        scale.unread = epoch
        history.append(step(X))
        gc.collect(1)
    assert len(traces) == 1
    for config["lr"] in (0.0, -0.0, 0, False):
        assert np.signbit(step(X)[0][0]) == np.signbit(config["lr"])
    assert len(traces) == 5


def test_functions_that_count_their_own_calls_are_traced_once_each(ws, traces):
    calls, state, counts = 0, Scale(), collections.Counter()
    state.calls = 0

    def count(x):
        global COUNT
        nonlocal calls
        COUNT, calls, state.calls = COUNT + 1, calls + 1, state.calls + 1
        counts["calls"] += 1
        return state(x)

    first, second = ws.function(count), ws.function(count)
    for state.training in [True, False] * 3:
        first(X), first(X[None]), second(X)
    assert calls == len(traces) == 6


def test_what_a_function_sets_up_itself_can_still_be_rebound(ws):
    state = Scale(None)

    def body(x):
        if state.factor is None:
            state.factor = 2.0
        return state(x)

    follows(ws, body, lambda: setattr(state, "factor", 3.0))


def test_a_value_that_changes_at_every_call_is_named(ws):
    scale = Scale()
    function = ws.function(scale)
    with pytest.warns(RuntimeWarning, match=r"`self.factor` keeps changing"):
        assert [function(X)[0] for scale.factor in range(60)] == list(range(60))


def test_guards_keep_no_instance_alive(ws):
    class Net:
        @ws.function
        def step(self, x):
            return sum([self.part(x) for _ in range(2)])

    net = Net()
    net.part = Scale()
    net.part.parent = net
    net.step(X)
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


def test_a_tensor_that_was_replaced_is_let_go(ws):
    weights = [ws.tensor(X)]
    function, old = ws.function(lambda x: x * weights[0]), weakref.ref(weights[0])
    function(X)
    weights = [weights[0] * 2]
    assert function(X).tolist() == [2, 8]
    gc.collect()
    assert old() is None


def test_a_profiler_goes_on_after_a_trace(ws):
    with cProfile.Profile() as profiler:
        ws.function(Scale())(X)
        times_rate(X)
    assert times_rate.__code__ in [entry.code for entry in profiler.getstats()]
    assert sys.getprofile() is None


def test_no_result_is_shared_between_calls(ws):
    constant = np.zeros(2, np.float32)
    function = ws.function(lambda x: {"shape": [list(x.shape)], "arrays": [constant, x], "no": []})
    function.save("f", X)
    loaded, tracked = ws.load_function("f"), ws.tensor(X, requires_grad=True)
    for results in (
        (function(X) for _ in range(3)),
        function.map([X] * 3),
        function.start(X, steps=3).wait().results(),
        (loaded(X) for _ in range(3)),
        (loaded(tracked) for _ in range(3)),
        (function(ws.tensor(X)) for _ in range(3)),
    ):
        for result in results:
            assert (result["shape"], result["no"]) == ([[2]], [])
            assert [np.asarray(array).tolist() for array in result["arrays"]] == [[0, 0], [1, 2]]
            result["shape"][0].append(7)
            result["no"].append(7)
            for array in result["arrays"]:
                if not getattr(array, "requires_grad", False):
                    array += 1
