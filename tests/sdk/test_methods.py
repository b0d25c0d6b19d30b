"""`@ws.function` in a class."""

import copy
import dataclasses
import gc
import inspect
import weakref

import numpy as np
import pytest

import outboard as ob

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def traced():
    return []


@pytest.fixture
def scaler(ws, traced):
    @dataclasses.dataclass  # so it has equality, and no hash
    class Scaler:
        factor: int

        @ws.function
        def scale(self, x):
            traced.append(self.factor)
            return self.factor * x

        @ws.function
        def twice(self, x):
            return self.scale(self.scale(x))

        @ws.function
        def draw(self):
            return ob.random.uniform((3,), seed=1)

    return Scaler


def test_each_instance_is_traced_once_by_itself(scaler, traced):
    instances = [scaler(2), scaler(3), scaler(3)]
    for instance in instances * 2:
        np.testing.assert_array_equal(instance.scale(X), instance.factor * X)
    assert traced == [2, 3, 3]


def test_a_copy_does_not_run_the_traces_of_its_original(scaler):
    original = scaler(2)
    original.scale(X)
    other = copy.copy(original)
    other.factor = 5
    np.testing.assert_array_equal(other.scale(X), 5 * X)


def test_each_instance_has_its_own_seeded_stream(scaler):
    one, other = scaler(1), scaler(1)
    first, second = one.draw(), one.draw()
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(other.draw(), first)


def test_a_method_does_all_that_a_function_does(ws, scaler):
    np.testing.assert_array_equal(scaler(2).twice(x=X), 4 * X)
    np.testing.assert_array_equal(list(scaler(3).scale.map([(X,), (-X,)])), [3 * X, -3 * X])
    scaler(4).scale.save("saved", X)
    np.testing.assert_array_equal(ws.load_function("saved")(x=X), 4 * X)
    assert scaler(5).scale.profile(X).name == "scale"
    assert list(inspect.signature(scaler(6).scale).parameters) == ["x"]


def test_an_instance_and_its_traces_end_together(scaler):
    instance = scaler(2)
    instance.scale(X)
    alive = weakref.ref(instance)
    del instance
    gc.collect()
    assert alive() is None
    for factor in range(20):  # at addresses that earlier ones had
        np.testing.assert_array_equal(scaler(factor).scale(X), factor * X)


def test_what_python_would_not_bind_is_not_bound(ws, scaler):
    class Holder:
        double = scaler(2).scale
        negate = staticmethod(ws.function(lambda x: -x))

    np.testing.assert_array_equal([Holder().double(X), Holder().negate(X)], [2 * X, -X])


def test_a_class_without_weak_references_is_told_what_to_do(ws):
    class Slotted:
        __slots__ = ()
        same = ws.function(lambda self, x: x)

    with pytest.raises(ob.TracingError, match="add '__weakref__' to its __slots__"):
        Slotted().same(X)
