"""A function follows values that it reaches indirectly, and those that other traces change."""

import collections
import configparser
import copy
import dataclasses
import sys
import threading
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import outboard as ob
from outboard._src.trace_cache import frames

X = np.array([1.0, 2.0], np.float32)


@pytest.fixture(scope="module")
def client():
    """All of this happens in the client, so one device is enough."""
    with ob.embedded(device="cpu") as embedded:
        yield embedded


@dataclasses.dataclass
class Block:
    k: float = 2.0

    def apply(self, x):
        return x * self.k


@dataclasses.dataclass(slots=True)
class Wrapper:
    inner: Block

    def apply(self, x):
        return x * self.inner.k


def times(x, k):
    return x * k


def through(x, blocks):
    for block in blocks:
        x = x * block.k
    return x


def nested_loops(x, net):
    for stage in net.stages:
        for block in stage:
            x = x * block.k
    return x


def loops_over_attributes(x, net):
    for _, part in sorted(net.parts.items()):
        for block in part.blocks:
            x = x * getattr(block, "k", 1.0)
    return x


def keywords_in_a_loop(x, net):
    for keywords in net.keywords:
        x = times(x, **keywords)
    return x


def a_rebound_local(x, net):
    block = net.first
    x = x * block.k
    block = None
    return x


def a_rebound_parameter(x, net):
    x = x * net.first.k
    net = None
    return x


def a_linked_list(x, net):
    link = net.chain
    while link:
        x, link = x * link.block.k, link.next
    return x


def closures_in_a_loop(x, net):
    for block in net.stages[0]:
        x = (lambda x: x * block.k)(x)
    return x


def first_of(net):
    return net.first


READS = {
    "helper": lambda x, net: through(x, net.stages[0]),
    "new list": lambda x, net: through(x, [net.first, net.last]),
    "deque": lambda x, net: x * net.queue[0].k,
    "if": lambda x, net: x * (net.first if len(x) else net.last).k,
    "or": lambda x, net: x * (net.first or net.last).k,
    "getter": lambda x, net: x * first_of(net).k,
    "vars": lambda x, net: times(x, **vars(net.first)),
    "__dict__": lambda x, net: times(x, **net.first.__dict__),
    "asdict": lambda x, net: times(x, **dataclasses.asdict(net.wrapper)["inner"]),
    "wrapper": lambda x, net: Wrapper(net.first).apply(x),
    "copy": lambda x, net: copy.copy(net.first).apply(x),
    "comprehensions": lambda x, net: x * sum(b.k for stage in net.stages for b in stage),
} | {
    read.__name__: read
    for read in (
        nested_loops,
        loops_over_attributes,
        keywords_in_a_loop,
        a_rebound_local,
        a_rebound_parameter,
        a_linked_list,
        closures_in_a_loop,
    )
}


def follows(ws, body, change):
    """Plain Python on arrays is the reference."""
    function = ws.function(body)
    before = function(X)
    change()
    after = function(X)
    assert not np.array_equal(before, after)
    np.testing.assert_array_equal(after, body(X))


@pytest.mark.parametrize("read", READS.values(), ids=list(READS))
def test_an_attribute_that_is_reached_indirectly(ws, read):
    first, last = Block(), Block()
    net = SimpleNamespace(
        first=first,
        last=last,
        stages=[[first, Block()], [Block(), last]],
        parts={"a": SimpleNamespace(blocks=(first, last)), "b": SimpleNamespace(blocks=[last])},
        keywords=[vars(first), {"k": 2.0}],
        chain=SimpleNamespace(block=first, next=SimpleNamespace(block=last, next=None)),
        queue=collections.deque([first]),
        wrapper=Wrapper(first),
    )
    follows(ws, lambda x: read(x, net), lambda: setattr(first, "k", 3.0))


def test_an_attribute_of_a_class_or_one_that_appears(ws):
    class Plain:
        k = 2.0

    plain, parts = Plain(), [Plain(), Plain()]
    follows(ws, lambda x: x * type(plain).k, lambda: setattr(Plain, "k", 3.0))
    follows(
        ws,
        lambda x: x * sum(getattr(part, "gain", 1.0) for part in parts),
        lambda: setattr(parts[0], "gain", 2.0),
    )


def test_an_import_inside_the_function(ws, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_settings", settings := types.ModuleType("my_settings"))
    settings.k, settings.blocks = 2.0, [Block(), Block()]

    def body(x):
        import my_settings
        from my_settings import blocks, k

        return through(x, blocks) * k * my_settings.gain

    settings.gain = 1.0
    follows(ws, body, lambda: setattr(settings, "k", 3.0))
    follows(ws, body, lambda: setattr(settings, "gain", 3.0))
    follows(ws, body, lambda: setattr(settings.blocks[0], "k", 3.0))


def test_a_setting_of_a_config_parser(ws):
    parser = configparser.ConfigParser()
    parser["model"] = {"k": "2"}

    def change():
        parser["model"]["k"] += "1"

    follows(ws, lambda x: x * parser.getfloat("model", "k"), change)
    follows(ws, lambda x: x * float(parser.get("model", "k")), change)
    follows(ws, lambda x: x * parser["model"].getint("k"), change)


def test_a_pytorch_tensor_that_changes_in_place(ws):
    torch = pytest.importorskip("torch")
    first = torch.ones(2)
    tensors = [first, torch.ones(2)]
    follows(ws, lambda x: x * first.numpy(), lambda: first.add_(1))
    follows(ws, lambda x: x * torch.stack(tensors).numpy(), lambda: first.add_(1))


def test_the_rate_of_a_dropout_layer(ws):
    layer = ob.nn.Dropout(1.0)
    function = ws.function(lambda x: layer(x, training=True))
    assert function(X).tolist() == [0, 0]
    layer.rate = 0.0
    assert function(X).tolist() == [1, 2]


def test_an_attribute_of_the_same_name_elsewhere_does_not_trace_again(ws):
    traces = []

    class Trainer:
        k = 0

        def forward(self, x):
            return through(x, self.blocks)

        @ws.function
        def step(self, x):
            traces.append(1)
            return self.forward(x)

    trainer = Trainer()
    trainer.blocks = [Block()]
    for trainer.k in range(3):
        trainer.step(X)
    assert len(traces) == 1


def test_what_the_function_makes_itself_is_not_checked_at_each_call(ws):
    block = Block()

    def body(x):
        shape, mask, options = [2, 1], np.ones(2, np.float32), {"axis": 0}
        parts = [Block().apply(x * mask).reshape(shape), block.apply(x).reshape(shape)]
        return {"sum": ob.concatenate(parts, **options).sum(), "shape": tuple(shape)}

    function = ws.function(body)
    function(X)
    ((traced,),) = function._traces._traces.values()
    assert {guard.name for guard in traced.guards} == {"Block", "Block.k", "block", "self.k"}


def test_a_change_while_another_thread_traces(ws):
    config, rates = {"k": 2.0}, [2.0]
    function = ws.function(lambda x: x * config["k"] * sum(rates))
    function(X)
    is_tracing, is_changed = threading.Event(), threading.Event()

    def wait(x):
        is_tracing.set()
        is_changed.wait(30)
        return x

    for change, factor in [(lambda: config.update(k=3.0), 6), (lambda: rates.append(1.0), 9)]:
        is_tracing.clear(), is_changed.clear()
        thread = threading.Thread(target=ws.function(wait), args=(X,))
        thread.start()
        assert is_tracing.wait(30)
        change()
        is_changed.set()
        thread.join()
        assert function(X)[0] == factor


def test_a_change_that_another_trace_makes(ws):
    config, block, lazy = {"k": 2.0}, Block(), Block(None)

    def set_up_lazily(x):
        if lazy.k is None:
            lazy.k = 2.0
        return x * lazy.k

    def write_a_namesake(x):
        Block().k = 5.0
        return x * block.k

    def change():
        config["k"] += 1
        block.k += 1
        lazy.k = block.k

    for body in (
        set_up_lazily,
        write_a_namesake,
        lambda x: x * config["k"],
        lambda x: times(x, **config),
    ):
        follows(ws, body, lambda: ws.function(lambda x: change() or x)(X))


def test_functions_that_both_write_a_place_do_not_outdate_each_other(ws):
    blocks, mode, log, counts = [Block(), Block()], {}, [], collections.Counter()

    def body(x, k):
        for block in blocks:
            block.k = k
        mode["k"] = k
        log.append(k)
        counts[f"rank {x.ndim}"] += 1
        return through(x, blocks) * mode["k"], len(log), len(counts)

    function = ws.function(body)
    assert [function(X, k)[0][0] for k in (2, 3) * 3] == [8, 27] * 3
    assert log == [2, 3]


def test_what_a_helper_has_let_go_of_is_freed_during_the_trace(ws):
    alive, most = weakref.WeakSet(), []

    class Scratch:
        k = 1.0

    def helper():
        scratches = [Scratch()]
        alive.add(scratches[0])
        most.append(len(alive))
        return scratches[0].k

    assert ws.function(lambda x: x * sum(helper() for _ in range(500)))(X)[0] == 500
    assert max(most) < 20


def test_a_helper_that_is_called_very_often_is_followed_without_a_look_at_each_call(
    ws, monkeypatch
):
    looks, read_frames = [], frames.Recording._read_frames

    def counted(recording, ended):
        looks.append(len(ended))
        read_frames(recording, ended)

    def scaler(block):
        return lambda x: x * block.k

    monkeypatch.setattr(frames.Recording, "_read_frames", counted)
    busy, late, enclosed = Block(1.0), Block(), Block()
    scale, scale_late = scaler(busy), scaler(enclosed)

    def body(x):
        total = sum([scale(busy.apply(1.0)) for _ in range(10_000)])
        return scale_late(late.apply(x)) * total

    follows(ws, body, lambda: setattr(late, "k", 3.0))
    follows(ws, body, lambda: setattr(enclosed, "k", 3.0))
    assert sum(looks) < 10_000  # of the 80,000 calls in four traces
