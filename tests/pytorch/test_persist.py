"""State in named blobs, against runs that were never broken."""

import copy
import functools
import gc
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import outboard as ob
from outboard.torch import function, persist, use
from outboard.torch._lazy import record
from support.proxy import Proxy
from support.servers import TeamServer, need_module, run_python


@pytest.fixture(autouse=True)
def back_to_the_box(box, ws):
    yield
    use(box)


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with TeamServer(tmp_path_factory.mktemp("data")) as server:
        yield server


class Script:
    """A training script, with all that makes resuming hard."""

    def __init__(self, ws=None, optimizer=torch.optim.AdamW, period=1, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(
            nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1)
        )
        self.optimizer = optimizer(self.model.to("outboard").parameters(), lr=0.1)
        self.scheduler = lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        self.period, self.step = period, 0
        if ws:
            self.state = persist(
                ws, model=self.model, optimizer=self.optimizer, scheduler=self.scheduler
            )
            self.step = self.state.steps

    def run(self, steps, before_scheduler=lambda step: None):
        losses = []
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            self.optimizer.zero_grad()
            loss = self.model(torch.randn(8, 4).to("outboard")).square().mean()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
            before_scheduler(self.step)
            if self.step % self.period == 0:
                self.scheduler.step()
        return losses


OPTIMIZERS = [
    torch.optim.AdamW,
    functools.partial(torch.optim.SGD, momentum=0.9),
    torch.optim.NAdam,
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["AdamW", "SGD", "NAdam"])
def test_a_script_that_runs_again_has_the_losses_of_an_unbroken_run(ws, optimizer):
    expected = Script(None, optimizer).run(6)
    first = Script(ws, optimizer)
    losses = first.run(3)
    second = Script(ws, optimizer, seed=1)
    assert (first.state.resumed, second.state.resumed, second.step) == (False, True, 3)
    assert losses + second.run(3) == expected


def test_a_recorded_step_resumes_too(ws):
    def run(script, steps):
        @function
        def step(x):
            script.optimizer.zero_grad()
            (loss := script.model(x).square().mean()).backward()
            script.optimizer.step()
            script.scheduler.step()
            return loss

        return [step(torch.randn(8, 4).to("outboard")).item() for _ in range(steps)]

    expected = run(Script(), 6)
    losses = run(Script(ws), 2) + run(Script(ws, seed=1), 2) + Script(ws, seed=2).run(2)
    assert losses == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("period", "last"), [(1, 3), (2, 3), (2, 4)])
def test_a_crash_before_the_schedulers_step_costs_nothing(ws, client, period, last):
    expected = Script(period=period).run(7)
    forks = {}
    Script(ws, period=period).run(last, lambda k: k == last and forks.update(at=ws.fork("crashed")))
    assert Script(forks["at"], period=period).run(7 - last) == expected[last:]
    use(ws)
    client.delete_workspace("crashed")


def test_a_step_that_is_cut_short_is_never_committed(ws):
    class Interrupted(torch.optim.SGD):
        def step(self):
            weight = self.param_groups[0]["params"][0]
            weight.data.add_(1).sum().item()
            if not completes:
                raise KeyboardInterrupt

    model = nn.Linear(2, 2)
    before = model.weight.detach().numpy().copy()
    persist(ws, model=model, optimizer=(optimizer := Interrupted(model.parameters())))
    completes = False
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    with pytest.warns(RuntimeWarning, match="cut short"):
        np.testing.assert_array_equal(ws.fetch("model/weight"), before)
    completes = True
    optimizer.step()
    np.testing.assert_array_equal(ws.fetch("model/weight"), before + 1 + 1)


@pytest.mark.parametrize("sets_data", [False, True])
def test_an_interrupted_step_is_undone_and_later_work_is_kept(ws, sets_data):
    class Projected(torch.optim.Adam):
        def step(self):
            super().step()
            if sets_data:
                model.bias.data = model.bias.data + 1
            if not completes:
                raise KeyboardInterrupt

    def step():
        optimizer.zero_grad()
        model(torch.ones(1, device="outboard")).sum().backward()
        optimizer.step()

    model, other, completes = nn.Linear(1, 1), torch.zeros(1), True
    torch.optim.Adam(model.parameters())  # Now the parent's step runs the hooks too.
    state = persist(ws, model=model, opt=(optimizer := Projected(model.parameters())), other=other)
    step()
    before, completes = model.bias.item(), False
    with pytest.raises(KeyboardInterrupt):
        step()
    other.add_(7)
    assert [ws.fetch(x).item() for x in ("model/bias", "opt/steps", "other")] == [before, 1, 7]
    assert (model.bias.item(), optimizer.state[model.bias]["step"]) == (before, 1)
    completes = True
    (step if sets_data else function(step))()
    assert ws.fetch("opt/steps") == state.steps == 2
    assert ws.fetch("model/bias").item() == model.bias.item() != before


def test_writes_after_a_failed_step_are_kept_and_the_scheduler_keeps_its_place(ws):
    def start():
        model = nn.Embedding(3, 2)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        persist(ws, model=model, optimizer=optimizer, scheduler=scheduler)
        return model, optimizer, scheduler

    model, optimizer, scheduler = start()
    with pytest.raises(IndexError):  # noqa: PT012
        for index in (0, 1, 7):
            model(torch.tensor([index]).to("outboard")).sum().backward()
            optimizer.step()
            scheduler.step()
    model.weight.data.fill_(5)
    model, _, scheduler = start()
    assert (model.weight.tolist(), scheduler.last_epoch) == ([[5, 5]] * 3, 2)


def test_a_step_that_fails_on_the_server_leaves_no_count_in_the_blobs(ws):
    model = nn.Embedding(3, 2)
    persist(ws, model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))

    def step(index):
        optimizer.zero_grad()
        model(torch.tensor([index]).to("outboard")).sum().backward()
        optimizer.step()

    def stored():
        return {name: ws.fetch(name).tolist() for name in ws.blobs()}

    step(0)
    before = stored()
    with pytest.raises(ob.IndexOutOfRangeError):
        step(7)
    assert stored() == before
    step(1)
    assert stored()["model/weight"] == model.weight.tolist() != before["model/weight"]


def test_a_warm_step_is_one_round_trip_of_a_known_graph(ws):
    script = Script(ws)
    script.run(4)
    sends, graphs = record.main.round, len(ws._remote.handles)
    script.run(5)
    assert (record.main.round, len(ws._remote.handles)) == (sends + 5, graphs)


@pytest.mark.parametrize("start", [0, 2])
def test_a_restore_takes_back_the_weights_the_counters_and_the_generators(team, start):
    script = Script(ws := team.connect("alice").workspace(f"restored-{start}"))
    script.run(start)
    ws.checkpoint("early")
    expected = script.run(3)
    ws.restore("early")
    assert script.state.steps == start
    assert script.run(3) == expected


def test_the_workspace_and_the_program_see_each_others_writes_in_order(ws):
    persist(ws, x=(x := torch.ones(2)))
    x.mul_(3)
    assert ws.fetch("x").tolist() == [3, 3]
    earlier = x + 1
    ws.feed("x", np.float32([5, 6]))
    x.add_(1)
    assert ws["x"].numpy().tolist() == x.tolist() == [6, 7]
    assert earlier.tolist() == [4, 4]


def test_loading_converting_and_replacing_keep_the_binding(ws):
    script = Script(ws)
    script.run(2)
    states = copy.deepcopy([script.model.state_dict(), script.optimizer.state_dict()])
    script.run(2)
    script.model.load_state_dict(states[0])
    script.optimizer.load_state_dict(states[1])
    assert ws.fetch("model/0.weight").tolist() == states[0]["0.weight"].tolist()
    assert (
        ws.fetch("optimizer/state/1/exp_avg").tolist() == states[1]["state"][1]["exp_avg"].tolist()
    )
    bias, old = script.model[0].bias, script.model[0].bias.data
    bias.data = torch.ones(6, device="outboard")
    assert ws.fetch("model/0.bias").tolist() == [1] * 6
    assert old.tolist() == states[0]["0.bias"].tolist()
    script.model.cpu().half().to("outboard")
    bias.data.mul_(2)
    np.testing.assert_array_equal(ws.fetch("model/0.bias"), np.full(6, 2, np.float16), strict=True)


def test_views_and_tensors_under_two_keywords_stay_shared(ws):
    def start():
        flat = torch.zeros(4, device="outboard")
        persist(ws, head=flat[:2], tail=flat[2:], first=(x := torch.zeros(1)), second=x)
        return flat, x

    for count in (1, 2):
        for tensor in start():
            tensor.add_(1)
        assert [ws.fetch(name)[0] for name in ("head", "tail", "first", "second")] == [count] * 4


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Linear(2, 4), "'model/weight' is float32"),
        (lambda: nn.Linear(2, 3).double(), "float64"),
        (lambda: nn.Linear(2, 3, bias=False), "no tensor for 'model/bias'"),
        (lambda: torch.optim.SGD([torch.ones(1, requires_grad=True)]), "something else"),
    ],
)
def test_a_mismatch_is_an_error_that_changes_nothing(ws, other, message):
    persist(ws, model=(model := nn.Linear(2, 3)))
    with pytest.raises(ob.InvalidArgumentError, match=message):
        persist(ws, extra=(extra := torch.ones(1)), model=other())
    model.bias.data.fill_(7)
    assert (list(ws.blobs()), extra.device.type) == (["model/bias", "model/weight"], "cpu")
    assert ws.fetch("model/bias").tolist() == [7] * 3


def test_training_a_layer_that_came_after_persist_gives_a_warning_until_it_is_kept(ws):
    persist(ws, model=(model := nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))))
    model[1] = nn.Linear(1, 2).to("outboard")
    with pytest.warns(RuntimeWarning, match="'model/1.weight' is being trained but is not kept"):
        torch.optim.SGD(model.parameters()).step()
    persist(ws, tuned=model)
    with warnings.catch_warnings(action="error"):
        torch.optim.SGD(model.parameters()).step()
    assert [x for x in ws.blobs() if x.startswith("tuned")] == ["tuned/1.bias", "tuned/1.weight"]


def test_what_cannot_be_kept_is_refused(ws):
    with pytest.raises(ob.InvalidArgumentError, match="'step' is a int"):
        persist(ws, step=3)
    with pytest.raises(ob.InvalidArgumentError, match=r"no blob 'model/weight'.*meta"):
        persist(ws, model=nn.Linear(1, 1, device="meta"))
    with pytest.raises(ob.InvalidArgumentError, match="not on the device"):
        persist(ws, optimizer=torch.optim.SGD(nn.Linear(1, 1).parameters()))
    assert not ws.blobs()


def llama():
    transformers = need_module("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 8000}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config)


class Counting(Proxy):
    nbytes = 0

    def _write(self, source, sink, in_transit):
        class Counter:
            def get(_):
                piece = in_transit.get()
                self.nbytes += len(piece[1]) if piece else 0
                return piece

        super()._write(source, sink, Counter())


def test_a_teammates_base_model_serves_inference_and_lora_with_no_transfer(team):
    peft = need_module("peft")
    base, tokens = llama(), torch.arange(3)[None]
    expected = base(tokens).logits[..., :9]
    persist(original := team.connect("alice").workspace("base"), model=base)
    team.token("bob")
    original.share("bob")
    del base
    gc.collect()
    with Counting(team.address) as proxy, ob.connect(proxy.address, team.token("bob")) as bob:
        shared, tokens = bob.workspace("alice/base"), tokens.to("outboard")
        with torch.device("meta"):
            hollow = llama()
        for make in (lambda: hollow, llama, lambda: llama().to("outboard").half().float()):
            model = make()
            assert persist(shared, model=model).resumed
            torch.testing.assert_close(model(tokens).logits[..., :9].cpu(), expected)
            assert model.lm_head.weight is model.model.embed_tokens.weight
        hollow = None
        mine, losses = shared.fork("mine"), []
        for keyword in ("adapter", "adapter", "model"):
            persist(mine, model=model)
            tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
            optimizer = torch.optim.Adam([x for x in tuned.parameters() if x.requires_grad], 0.01)
            persist(mine, **{keyword: tuned}, optimizer=optimizer)
            (loss := tuned(tokens, labels=tokens).loss).backward()
            optimizer.step()
            losses.append(loss.item())
            model = llama()
        assert losses[1] < losses[0]
        assert len([name for name in mine.blobs() if name.startswith("adapter/")]) == 4
        assert proxy.nbytes < 8000 * 64 * 4 / 2


def test_after_a_kill_of_the_server_a_script_goes_on_from_its_last_save(team):
    expected = Script().run(6)
    ws = team.connect("alice").workspace("run")
    script = Script(ws)
    script.run(2)
    ws.save()
    script.run(1)
    team.kill()
    team.start()
    with pytest.raises(ob.Error, match="persist"):
        script.run(1)
    done = script.state.steps
    assert done in (2, 3)
    assert script.run(1) == expected[done : done + 1]
    assert Script(team.connect("alice").workspace("run")).run(2) == expected[done + 1 : done + 3]


@pytest.mark.parametrize("ending", ["", "client.close()"])
def test_the_last_writes_reach_the_disk_of_an_embedded_server(tmp_path, ending):
    run_python(
        "import sys, torch, outboard as ob, outboard.torch\n"
        "client = ob.embedded(data=sys.argv[1], device='cpu')\n"
        "ob.torch.persist(client.workspace('w'), x=(x := torch.ones(1)))\n"
        f"x.add_(1)\n{ending}",
        tmp_path,
    )
    with ob.embedded(data=tmp_path, device="cpu") as client:
        assert client.workspace("w").fetch("x").tolist() == [2]
