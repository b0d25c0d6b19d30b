"""Which workspace the device uses, and what becomes of tensors when that changes or goes."""

import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import outboard as ob
from outboard.torch import use
from support.servers import TeamServer, run_python


@pytest.fixture(autouse=True)
def back_to_the_box(box, ws):
    yield
    use(box)


@pytest.fixture
def logged_out(tmp_path):
    ours = {name: x for name, x in os.environ.items() if not name.startswith("OUTBOARD_")}
    return ours | {"HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}


def test_tensors_and_the_generator_move_to_another_workspace(ws):
    torch.manual_seed(0)
    expected = [torch.rand(2, device="outboard").tolist() for _ in range(2)]
    torch.manual_seed(0)
    held = torch.rand(2, device="outboard")
    torch.outboard.synchronize()
    recorded = held * 2
    use(ws)
    assert [held.tolist(), torch.rand(2, device="outboard").tolist()] == expected
    assert recorded.tolist() == [2 * x for x in expected[0]]


def test_tensors_move_even_if_the_collector_has_frozen_them(ws):
    x = torch.arange(2, device="outboard")
    torch.outboard.synchronize()
    gc.freeze()
    use(ws)
    assert (x + 1).tolist() == [1, 2]


def test_a_closed_client_costs_only_its_tensors(server, ws):
    with ob.connect(server.address, server.token) as other:
        use(other.workspace(ws.name))
        lost, at_hand = torch.rand(2, device="outboard"), torch.ones(2).to("outboard")
        torch.outboard.synchronize()
    use(ws)
    with pytest.raises(ob.UnavailableError, match=r"has no value.*closed.*persist"):
        lost.tolist()
    assert (at_hand + torch.rand(2, device="outboard")).floor().tolist() == [1, 1]


def test_the_logins_private_workspace_is_made_anew_after_its_server_is_killed(tmp_path):
    script = """if True:
        import torch, outboard as ob, outboard.torch
        old = torch.rand(2, device="outboard")
        print(len(old.tolist()), flush=True)
        input()
        new = torch.ones(2, device="outboard") + 1
        print(new.tolist())
        try:
            old.tolist()
        except ob.Error as error:
            print("persist" in str(error), (new + torch.rand_like(new)).floor().tolist())
    """
    with TeamServer(tmp_path) as team:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-c", script]
        with subprocess.Popen(command, env=team.environment("alice"), **options) as process:
            assert process.stdout.readline() == "2\n"
            team.kill()
            team.start()
            assert process.communicate("\n")[0] == "[2.0, 2.0]\nTrue [2.0, 2.0]\n"
        assert team.connect("alice").workspaces() == []


def test_without_a_login_a_server_starts_only_when_needed_and_is_announced_once(logged_out):
    script = """if True:
        import contextlib, io, torch, outboard as ob, outboard.torch
        from outboard_protocol import server_extra

        with contextlib.redirect_stderr(said := io.StringIO()):
            for seed in range(3000):
                torch.default_generator.manual_seed(seed), torch.outboard.manual_seed(seed)
                with torch.random.fork_rng(device_type="outboard"):
                    torch.accelerator.synchronize()
            x = torch.ones(2).to("outboard")
            assert not said.getvalue()

            installed, server_extra._MODULES = server_extra._MODULES, ("absent",)
            try:
                (x + 1).tolist()
            except ob.UnavailableError as error:
                print("outboard login" in str(error))
            server_extra._MODULES = installed
            print((x + 1).tolist(), (x + 2).tolist())
        print(said.getvalue().count("embedded server"))
    """
    assert run_python(script, env=logged_out) == "True\n[2.0, 2.0] [3.0, 3.0]\n1\n"


def test_the_device_can_be_imported_after_a_backward(server):
    script = """if True:
        import torch
        torch.ones(1, requires_grad=True).sum().backward()
        import outboard.torch
        (x := torch.ones(1, device="outboard", requires_grad=True)).mul(3).sum().backward()
        print(x.grad.item())
    """
    assert run_python(script, env=server.environment) == "3.0\n"


def test_nothing_else_imports_pytorch():
    root = Path(ob.__file__).parents[2]
    importing = re.compile(r"^\s*(import|from) (outboard\.)?torch\b|import_module\(.torch", re.M)
    packages = ("client", "kernels", "protocol", "server")
    sources = [path for package in packages for path in (root / package).rglob("*.py")]
    importers = {path for path in sources if importing.search(path.read_text())}
    assert importers
    assert all(path.is_relative_to(root / "client/outboard/torch") for path in importers)


def test_without_pytorch_only_the_device_is_missing():
    script = """if True:
        import sys
        sys.modules["torch"] = None
        import outboard.cli, outboard.nn, outboard.optim
        try:
            import outboard.torch
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "its 'torch' extra" in run_python(script)
