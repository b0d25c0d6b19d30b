import concurrent.futures
import json
import stat
import time

import numpy as np
import pytest

import outboard as ob
from outboard_server.commands.options import size
from support.graphs import endless_loop, registered
from support.servers import TeamServer


@pytest.fixture
def user(outboard, team):
    return lambda *words, **options: outboard("user", *words, "--data", team.data, **options)


def test_adding_rotating_and_removing_apply_at_once(team, user):
    (first,) = user("add", "grace").splitlines()
    with ob.connect(team.address, first) as client:
        assert client.user == "grace"
        client.workspace("w").feed("x", 1)
        (second,) = user("rotate", "grace").splitlines()
        with pytest.raises(ob.AuthenticationError, match="revoked"):
            client.workspaces()
    with ob.connect(team.address, second) as client:
        assert client.workspaces() == ["w"]
        assert "grace" in user("list").split()
        user("remove", "grace")
        with pytest.raises(ob.AuthenticationError):
            client.workspaces()
    assert "grace" not in user("list").split()


def test_a_removed_name_comes_back_only_on_purpose(team, user, ada):
    ada.workspace("w").feed("x", 1)
    user("remove", ada.user)
    assert "--restore" in user("add", ada.user, status=1)
    assert "no user" in user("rotate", ada.user, status=1)
    with ob.connect(team.address, user("add", ada.user, "--restore")) as again:
        assert again.workspace("w").fetch("x") == 1


def test_mistakes_are_named(user, outboard, ada, tmp_path):
    assert "already" in user("add", ada.user, "--restore", status=1)
    assert "no user 'nobody'" in user("remove", "nobody", status=1)
    assert "such as 8GB" in user("add", "new", "--quota", "lots", status=2)
    assert "HOST:PORT" in user("add", "new", "--invite", "box:port", status=1)
    assert "new" not in user("list").split()
    for name in ("../x", "..", "a/b", "Ada", "a b", "a\n", "", "a" * 65):
        assert "name" in user("add", name, status=1)
    assert "no data folder" in outboard("user", "list", "--data", tmp_path / "typo", status=1)
    (tmp_path / "users.sqlite").write_bytes(b"damaged" * 100)
    assert "not a database" in outboard("user", "list", "--data", tmp_path, status=1)


@pytest.mark.parametrize(
    ("text", "nbytes"), [("8GB", 8 * 10**9), ("512MiB", 2**29), ("1.5 kb", 1500), ("7", 7)]
)
def test_sizes(text, nbytes):
    assert size(text) == nbytes


def test_a_users_own_quota_applies_and_changes_at_once(team, user):
    token, big = user("add", "frugal", "--quota", "1MiB", "--admin"), np.zeros(2**21, np.uint8)
    with ob.connect(team.address, token) as client:
        ws = client.workspace("w")
        with pytest.raises(ob.QuotaError, match="frugal's memory quota"):
            ws.feed("x", big)
        user("set", "frugal", "--quota", "default", "--disk-quota", "1MB")
        with pytest.raises(ob.QuotaError, match="frugal's disk quota"):
            ws.feed("x", big)
        listed = {"name": "frugal", "is_admin": True, "memory_quota": None, "disk_quota": 10**6}
        assert listed | {"is_application": False} in json.loads(user("list", "--json"))
        user("set", "frugal", "--disk-quota", "default")
        ws.feed("x", big)


def test_a_user_becomes_an_application_at_once_and_stays_one(team, user):
    with ob.connect(team.address, user("add", "shop")) as client:
        step = client.workspace("w").function(lambda x: x + 1)
        assert step(1) == 2
        user("set", "shop", "--application")
        user("set", "shop", "--quota", "1GB")
        with pytest.raises(ob.PermissionDeniedError, match="shop is an application"):
            step(1)
        assert "shop  application  1.0 GB of memory" in user("list")
    with pytest.raises(ob.PermissionDeniedError, match="shop is an application"):
        ob.connect(team.address, user("rotate", "shop"))


def test_removal_stops_a_run_though_no_other_call_arrives(user, ada):
    ws = ada.workspace("w")
    ws.feed("count", 0)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        spinning = threads.submit(registered(ws, endless_loop(), timeout=30))
        time.sleep(0.3)
        user("remove", ada.user)
        assert isinstance(spinning.exception(), ob.AuthenticationError)


def test_no_token_reaches_the_disk_or_the_log_and_no_name_becomes_a_path(outboard, tmp_path):
    data, log = tmp_path / "deep" / "data", tmp_path / "log"
    token = outboard("user", "add", "ada", "--data", data).strip()
    names = ["..", ".", "..\\x", "%2e%2e%2fx", "~", "C:"]
    with log.open("w") as stderr, TeamServer(data, stderr=stderr) as server:
        with ob.connect(server.address, token) as client:
            for name in names:
                client.workspace(name).feed("../../x", 1)
            assert client.workspaces() == sorted(names)
        with pytest.raises(ob.AuthenticationError):
            ob.connect(server.address, token + "x")
        assert server.stop() == 0
    assert {*tmp_path.iterdir(), *data.parent.iterdir()} == {data.parent, data, log}
    assert stat.S_IMODE(data.stat().st_mode) == 0o700
    assert stat.S_IMODE((data / "users.sqlite").stat().st_mode) == 0o600
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert token.encode() not in file.read_bytes()
