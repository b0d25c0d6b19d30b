"""Logins, exported files and the TLS identity are on disk when their commands return."""

import pytest

from outboard._src.transport import login
from outboard_protocol import disk
from outboard_protocol.credentials import Credentials
from outboard_server.state.access.certificates import own_identity
from support.failing_disk import FailingDisk, Switch


@pytest.fixture
def watched(tmp_path, monkeypatch):
    (tmp_path / "root").mkdir()
    return FailingDisk(tmp_path / "root", Switch(tmp_path / "switch"), monkeypatch.setattr)


def test_every_change_of_a_login_is_synced(watched, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTBOARD_LOGIN_FILE", str(tmp_path / "root" / "new" / "deep" / "login"))
    for token in ("first", "second"):
        login.add(Credentials("box", 1, token, "", False), "ada")
        assert not watched.unsynced()
    login.forget(None)
    assert not watched.unsynced()
    assert [kept.token for kept in login.by_name().values()] == ["first"]


def test_an_exported_file_and_a_new_identity_are_synced(watched, tmp_path):
    with disk.replacing(tmp_path / "root" / "model.onnx") as temporary:
        temporary.write_bytes(b"model")
    assert not watched.unsynced()
    own_identity(tmp_path / "root")
    assert not watched.unsynced()


@pytest.mark.parametrize("name", ["key.pem", "certificate.pem"])
@pytest.mark.parametrize("is_empty", [False, True])
def test_half_an_identity_is_kept_and_replaced(tmp_path, name, is_empty):
    old, lost = own_identity(tmp_path), tmp_path / "tls" / name
    lost.write_bytes(b"") if is_empty else lost.unlink()
    assert old != own_identity(tmp_path) == own_identity(tmp_path)
    assert {path.read_bytes() for path in lost.parent.glob("*.unpaired-*")} & set(old)
