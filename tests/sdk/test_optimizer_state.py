"""Which stored state an optimizer goes on from, and which parameters a step moves."""

import numpy as np
import pytest

import outboard as ob
from outboard import optim
from support import onnx_models, servers

START = np.float32([1, -2])


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """None of this depends on the device, and checkpoints need a data folder."""
    with ob.embedded(device="cpu", data=tmp_path_factory.mktemp("data")) as client:
        yield client


@pytest.fixture
def ws(ws):
    for name in "abc":
        ws.feed(name, START)
    return ws


def contents(ws):
    return {name: ws.fetch(name).tolist() for name in ws.blobs()}


def stepper(ws, optimizer):
    """A function that takes one step on a loss of the named parameters."""
    return ws.function(lambda names: optimizer.minimize(sum((ws[n] ** 2).sum() for n in names)))


class Reference:
    """PyTorch's optimizer of all three parameters, which passes over those with no gradient."""

    def __init__(self, kind, groups=({"params": "abc"},), **settings):
        torch = servers.need_module("torch")
        self.weights = {name: torch.tensor(START, requires_grad=True) for name in "abc"}
        groups = [g | {"params": [self.weights[name] for name in g["params"]]} for g in groups]
        self.optimizer = getattr(torch.optim, kind)(groups, **settings)

    def step(self, *batches):
        self.optimizer.zero_grad()
        for names in batches:
            (sum((self.weights[n] ** 2).sum() for n in names) / len(batches)).backward()
        self.optimizer.step()

    def assert_matches(self, ws):
        for name, weight in self.weights.items():
            np.testing.assert_allclose(ws.fetch(name), weight.detach(), rtol=1e-5, err_msg=name)


def test_building_again_changes_nothing_that_is_stored(ws):
    first = optim.Adam(ws, ["a", "b"], lr=0.1)
    stepper(ws, first)("ab")
    first.lr = 0.001
    before = contents(ws)
    again = optim.Adam(ws, ["b", "a"], lr=0.1)
    assert (again.resumed, again.lr, again.steps) == (True, 0.001, 1)
    assert contents(ws) == before


def test_an_edited_rate_replaces_the_stored_one_and_the_rest_goes_on(ws):
    optim.SGD(ws, ["a"], lr=0.2, momentum=0.5)  # edited before it takes a step
    edited = optim.SGD(ws, ["a"], lr=0.1, momentum=0.5)
    step = ws.function(lambda: edited.minimize(ws["a"].sum()))
    step()
    for rate in (0.2, 0.1):
        edited.lr = 0.001
        edited = optim.SGD(ws, ["a"], lr=rate, momentum=0.5)
        assert (edited.resumed, edited.lr) == (True, rate)
        step()
    np.testing.assert_allclose(ws.fetch("a"), START - 0.1 - 0.2 * 1.5 - 0.1 * 1.75, rtol=1e-6)
    assert edited.steps == 3


def test_an_optimizer_that_an_edit_has_replaced_refuses_the_new_rate(ws):
    first = optim.SGD(ws, ["a"], lr=0.1)
    traced = stepper(ws, first)
    traced("a")
    first.apply({"a": START})
    optim.SGD(ws, ["a"], lr=0.2)
    for use in (
        lambda: traced("a"),
        lambda: stepper(ws, first)("a"),
        lambda: first.apply({"a": START}),
        lambda: setattr(first, "lr", 0.3),
    ):
        with pytest.raises(ob.InvalidArgumentError, match=r"built again with lr=0\.2.*name="):
            use()


@pytest.mark.parametrize("names", ["a", "b", "abc"])
def test_an_optimizer_that_is_built_later_leaves_the_first_alone(ws, names):
    theirs = Reference("Adam", [{"params": "ab"}], lr=0.1)
    first = optim.Adam(ws, ["a", "b"], lr=0.1)
    step = stepper(ws, first)
    for run in range(3):
        step("ab")
        theirs.step("ab")
        second = optim.Adam(ws, list(names), lr=0.1)
        second.lr = 0
        stepper(ws, second)(names)
        assert (first.lr, first.steps, second.steps) == (0.1, run + 1, run + 1)
    theirs.assert_matches(ws)


@pytest.mark.parametrize("crash_after", [1, 3, 4, 7, 9])
def test_phases_have_their_own_schedules_and_resume_after_a_crash(ws, crash_after):
    phases = [("b", 3), ("ab", 3), ("abc", 3)]

    def script(allowed):
        for names, steps in phases:
            optimizer = optim.Adam(ws, list(names), lr=0.3, schedule=optim.linear_decay(steps))
            step = stepper(ws, optimizer)
            for _ in range(optimizer.steps, steps):
                step("abc")
                if not (allowed := allowed - 1):
                    return

    script(crash_after)
    script(np.inf)
    theirs = Reference("Adam")
    for names, steps in phases:
        for taken in range(steps):
            theirs.optimizer.param_groups[0]["lr"] = 0.3 * (1 - taken / steps)
            theirs.step(names)
    theirs.assert_matches(ws)


def test_an_optimizer_that_has_yet_to_step_starts_from_the_latest_moments(ws):
    theirs, step = Reference("Adam", lr=0.1), stepper(ws, optim.Adam(ws, ["a", "b"], lr=0.1))
    for _ in range(2):
        step("ab")
        theirs.step("ab")
        frozen = optim.Adam(ws, ["b"], lr=0.1)
    stepper(ws, frozen)("b")
    theirs.step("b")
    theirs.assert_matches(ws)


@pytest.mark.parametrize("sets", [("ab", "ac"), ("ac", "bc"), ("ab", "a")], ids=str)
def test_two_optimizers_share_nothing_in_this_run_or_the_next(ws, sets):
    theirs = Reference("Adam", [{"params": sets[0]}], lr=0.1)
    second = type(theirs.optimizer)([theirs.weights[name] for name in sets[1]], lr=0.01)
    pair = theirs.optimizer, second
    for run in (1, 2):
        ours = [optim.Adam(ws, list(s), lr) for s, lr in zip(sets, (0.1, 0.01), strict=True)]
        steps = [stepper(ws, optimizer) for optimizer in ours]
        for which in (0, 1, 0):
            steps[which](sets[which])
            theirs.optimizer = pair[which]
            theirs.step(sets[which])
        assert [(each.lr, each.steps) for each in ours] == [(0.1, 2 * run), (0.01, run)]
    theirs.assert_matches(ws)


@pytest.mark.parametrize(("kind", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_parameters_come_and_go_with_their_moments(ws, kind, settings):
    theirs = Reference(kind, lr=0.1, **settings)
    phases = ["b", "ab", "b", "abc", "ac", "abc"]
    for number, names in enumerate(phases):
        optimizer = getattr(optim, kind)(ws, list(names), lr=0.1, **settings)
        assert optimizer.steps == phases[:number].count(names)
        stepper(ws, optimizer)("abc")
        theirs.step(names)
    theirs.assert_matches(ws)


def test_another_mix_of_parameters_starts_from_copies_of_their_moments(ws):
    theirs = Reference("Adam", lr=0.1)
    for names in ("ab", "bc"):
        optimizer = optim.Adam(ws, list(names), lr=0.1)
        step = stepper(ws, optimizer)
        for _ in range(2):
            step(names)
            theirs.step(names)
        assert optimizer.steps == 2
    theirs.assert_matches(ws)


def test_a_job_outlives_the_addition_of_a_parameter(ws):
    job = stepper(ws, optim.Adam(ws, ["b"])).start("b", steps=10**9, every=10**9)
    while not job.steps_done:
        assert job.status == "running"
    optim.Adam(ws, ["a", "b"])
    before = job.steps_done
    while job.steps_done < before + 2:
        assert job.status == "running"
    job.cancel()


def test_state_that_goes_missing_with_a_restored_checkpoint_is_made_again(ws):
    theirs = Reference("Adam", lr=0.1)
    theirs.step("b")
    theirs.step("ab")
    stepper(ws, optim.Adam(ws, ["b"], lr=0.1))("b")
    ws.checkpoint("frozen")
    step = stepper(ws, optim.Adam(ws, ["a", "b"], lr=0.1))
    for _ in range(2):  # before the step has been traced, and after
        ws.restore("frozen")
        step("ab")
        theirs.assert_matches(ws)


def _use(ws, name):
    return (ws.parameter(name) ** 2).sum()


LOSSES = {
    "unread": lambda ws, uses_b: _use(ws, "a") + (_use(ws, "b") if uses_b else 0),
    "detached": lambda ws, uses_b: (
        _use(ws, "a") + (_use(ws, "b") if uses_b else _use(ws, "b").detach())
    ),
    "branch": lambda ws, uses_b: ob.cond(
        (ws["c"][0] > 0) == uses_b, lambda: _use(ws, "a") + _use(ws, "b"), lambda: _use(ws, "a")
    ),
}


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize("how", LOSSES)
def test_a_parameter_that_the_loss_does_not_use_stays_still(ws, how, mode):
    optimizer, theirs = optim.AdamW(ws, ["a", "b"], lr=0.1), Reference("AdamW", lr=0.1)

    def step(uses_b):
        gradients = optimizer.gradients(LOSSES[how](ws, uses_b))
        optimizer.apply(optim.clip_by_value(gradients, 100.0))

    step = ws.function(step) if mode == "graph" else step
    for uses_b in (True, False, False, True):
        step(uses_b)
        theirs.step("ab" if uses_b else "a")
    theirs.assert_matches(ws)


def test_a_gradient_of_zero_is_still_applied(ws):
    optimizer = optim.SGD(ws, ["a"], lr=0.5, weight_decay=1)
    ws.function(lambda: optimizer.minimize((0 * ws["a"]).sum()))()
    np.testing.assert_array_equal(ws.fetch("a"), START / 2)


def test_groups_have_their_own_settings_and_follow_the_rate(ws):
    groups = [
        {"params": ["a"], "lr": 0.01, "betas": (0.5, 0.6)},
        {"params": ["b"], "weight_decay": 0},
    ]
    optimizer = optim.AdamW(ws, [*groups, "c"], lr=0.1, weight_decay=0.3)
    theirs = Reference("AdamW", [*groups, {"params": "c"}], lr=0.1, weight_decay=0.3)
    step = stepper(ws, optimizer)
    for _ in range(3):
        step("abc")
        theirs.step("abc")
        optimizer.lr /= 2
        for group in theirs.optimizer.param_groups:
            group["lr"] /= 2
    theirs.assert_matches(ws)
    assert optimizer.parameters == ["a", "b", "c"]


def test_the_rate_is_the_first_groups_if_every_group_has_its_own(ws):
    optimizer = optim.SGD(ws, [{"params": "a", "lr": 0.25}, {"params": "b", "lr": 0.5}], lr=1e-3)
    assert optimizer.lr == 0.25
    optimizer.apply({"a": 1.0, "b": 1.0}, lr=1.0)
    np.testing.assert_array_equal([ws.fetch("a"), ws.fetch("b")], [START - 1, START - 2])


def test_settings_that_an_assignment_would_not_reach_refuse_it(ws):
    optimizer = optim.SGD(ws, ["a"], lr=0.1)
    for name in ("weight_decay", "momentum", "schedule", "max_grad_norm", "accumulate"):
        with pytest.raises(AttributeError, match=f"again with {name}="):
            setattr(optimizer, name, 1)


def test_a_function_reads_and_sets_the_rate_at_every_call(ws):
    optimizer = optim.SGD(ws, ["a"], lr=0.5)

    @ws.function
    def step():
        optimizer.minimize(ws["a"].sum())
        optimizer.lr /= 2
        return optimizer.steps

    assert ([step(), step()], optimizer.lr) == ([1, 2], 0.125)
    np.testing.assert_array_equal(ws.fetch("a"), START - 0.75)


@pytest.mark.parametrize("others", [[], ["a"], ["z"]], ids=str)
@pytest.mark.parametrize("how", ["replace", "delete"])
def test_the_state_of_a_models_weights_goes_with_them(ws, tmp_path, others, how):
    onnx = servers.need_module("onnx")
    graph = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        scale (float[2] x) => (float[2] y) <float[2] w = {1, -2}> { y = Mul(x, w) }""")
    path = onnx_models.save(graph, tmp_path / "m.onnx")
    ws.feed("m/w/note.steps_seen", START)
    weights = []
    for run in range(2):
        if run and how == "delete":
            ws.delete_model("m")
        names = ws.load_onnx(path, replace=how == "replace").parameters + others
        for name in others:
            ws.feed(name, START)
        optimizer = optim.Adam(ws, names, lr=0.1, schedule=optim.cosine_decay(2))
        assert (optimizer.resumed, optimizer.steps) == (False, 0)
        list(stepper(ws, optimizer).map([(tuple(names),)] * 2))
        weights.append([ws.fetch(name).tolist() for name in names])
    assert weights[0] == weights[1]
    assert weights[0][0] != START.tolist()
    assert "m/w/note.steps_seen" in ws


def test_a_step_is_still_skipped_after_restoring_a_checkpoint_from_before_any_scaling(ws):
    optimizer = optim.SGD(ws, ["a"], lr=0.1)
    ws.checkpoint("unscaled")

    @ws.function
    def gradients():
        with ob.autocast("float16"):
            return optimizer.gradients(START @ ws["a"])

    for _ in range(2):
        ws.restore("unscaled")
        optimizer.apply(gradients())
        assert (optimizer.steps, optimizer.skipped_steps) == (0, 1)


def test_accumulated_gradients_are_averaged_and_survive_the_script(ws):
    theirs = Reference("AdamW", lr=0.1)
    batches = ["ab", "a", "a", "ac", "a", "a"]
    for run in (batches[:2], batches[2:]):
        optimizer = optim.AdamW(ws, list("abc"), lr=0.1, accumulate=3)
        step = stepper(ws, optimizer)
        for names in run:
            step(names)
    theirs.step(*batches[:3])
    theirs.step(*batches[3:])
    theirs.assert_matches(ws)
    assert optimizer.steps == 2


def test_the_effective_rate_is_that_of_the_next_step(ws):
    optimizer = optim.SGD(ws, ["a"], lr=0.5, schedule=optim.linear_decay(4))

    @ws.function
    def step():
        rate, before = optimizer.effective_lr, ws["a"]
        optimizer.minimize(before.sum())
        return rate, (before - ws["a"])[0]

    for expected in (0.5, 0.375, 0.25):
        assert (optimizer.effective_lr, *step(), optimizer.lr) == (*[expected] * 3, 0.5)


def test_mistakes_are_refused_before_anything_is_stored(ws):
    for parameters, options, message in [
        ([{"params": ["a"], "weight_deacy": 0}], {}, "did you mean 'weight_decay'"),
        ([{"lr": 0.1}], {}, "in 'params'"),
        ([{"params": ["a"], "lr": -1}], {}, "lr must be"),
        ([{"params": ["a"], "lr": 1}, "a"], {}, "'a' is in two parameter groups"),
        ([{"params": ["a"], "lr": 1}], {"lr": 0}, "cannot be 0"),
        ([{"params": []}], {}, "needs the names of blobs"),
        (["a"], {"accumulate": 0}, "1 or more"),
        (["a"], {"betas": 0.9}, "two numbers"),
    ]:
        with pytest.raises(ob.InvalidArgumentError, match=message):
            optim.Adam(ws, parameters, **options)
    assert list(ws.blobs()) == list("abc")
    with pytest.raises(ob.InvalidArgumentError, match="has no parameter 'b'"):
        optim.Adam(ws, ["a"]).apply({"b": START})


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_the_head_of_a_model_that_the_loss_leaves_out_stays_still(ws, mode, tmp_path):
    onnx = servers.need_module("onnx")
    graph = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        heads (float[1, 64] x) => (float[1, 64] p, float[1, 64] q) {
            p = MatMul(x, u)
            q = MatMul(x, v)
        }""")
    for name in "uv":
        weight = onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), name)
        graph.graph.initializer.append(weight)
    model = ws.load_onnx(onnx_models.save(graph, tmp_path / "heads.onnx"))
    optimizer = optim.SGD(ws, model.parameters, lr=0.25, weight_decay=1)

    def step(x):
        optimizer.minimize(model(x)["p"].sum())

    (ws.function(step) if mode == "graph" else step)(ws.tensor(np.ones((1, 64), np.float32)))
    assert [ws.fetch(name).mean() for name in sorted(model.parameters)] == [0.5, 1]
