"""Several logins, invitations and certificates as users paste and save them, and host names."""

import json
import os
import select
import socket
import ssl
import stat
import subprocess
import sys
import textwrap

import pytest

import outboard as ob
from outboard._src.transport import dialing, login
from outboard_protocol import invitations
from outboard_protocol.credentials import Credentials
from outboard_server.state.access import certificates
from support import servers

NAME = "gpu-box.invalid"


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("secure"), "--tls") as server:
        yield server


@pytest.fixture
def certificate(secure):
    return (secure.data / "tls/certificate.pem").read_text()


def credentials(server, user):
    host, port = server.address.split(":")
    file = server.data / "tls/certificate.pem"
    trusted = file.read_text() if file.exists() else ""
    return Credentials(host, int(port), server.token(user), trusted)


def invitation(server, user):
    return invitations.encode(credentials(server, user))


def who(*address, **options):
    with ob.connect(*address, **options) as client:
        return f"{client.user}@{client.address}"


def test_each_server_keeps_its_login(outboard, team, secure):
    ada, bob = f"ada@{team.address}", f"bob@{secure.address}"
    outboard("login", invitation(team, "ada"))
    outboard("login", invitation(secure, "bob"))
    assert outboard("logins") == f"  {ada}\n* {bob}\n"
    assert (who(), who(team.address)) == (bob, ada)
    assert outboard("use", team.address) == f"using {ada}\n"
    assert (who(), who(secure.address)) == (ada, bob)
    assert json.loads(outboard("logins", "--json")) == [
        {"name": ada, "address": team.address, "current": True},
        {"name": bob, "address": secure.address, "current": False},
    ]
    assert "several logins match" in outboard("use", "127.0.0.1", status=1)
    assert f"you have {ada}, {bob}" in outboard("use", "nobody", status=1)
    files = [file for file in login.path().parent.rglob("*") if file.is_file()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_logout_forgets_one_login_and_chooses_no_other(outboard, team, secure):
    for server, user in [(team, "ada"), (team, "bob"), (secure, "ada")]:
        outboard("login", invitation(server, user))
    assert who(team.address) == f"bob@{team.address}"
    outboard("logout", f"bob@{team.address}")
    assert who() == f"ada@{secure.address}"
    outboard("logout")
    with pytest.raises(ob.InvalidArgumentError, match=f"ada@{team.address} with `outboard use"):
        ob.connect()
    assert outboard("logout") == ""
    (left,) = (file for file in login.path().parent.rglob("*") if file.is_file())
    assert team.token("ada") in left.read_text()


def test_only_a_token_of_the_same_server_replaces_one(outboard, certificate):
    """Through a tunnel, one address is now this server and now that."""
    other = certificates.self_signed(certificates.PINNED_NAME).chain.decode()
    offered = [("rotated", certificate), ("a", certificate), ("b", other), ("c", ""), ("d", "")]
    for token, trusted in [*offered, offered[-1]]:
        login.add(Credentials("localhost", 7460, token, trusted), "ada")
    assert sorted(each.token for each in login.by_name().values()) == ["a", "b", "c", "d"]
    assert login.current().token == "d"


def test_a_login_of_version_0_1_works_and_outlasts_the_next(outboard, team, secure, certificate):
    host, port = secure.address.split(":")
    login.path().parent.mkdir()
    login.path().write_text(
        f'{{"host": "{host}", "port": {port}, "token": "{secure.token("ada")}", '
        f'"trusted": {json.dumps(certificate)}, "insecure": false}}'
    )
    assert who() == f"ada@{secure.address}"
    assert outboard("logins") == f"* {secure.address}\n"
    outboard("login", invitation(team, "bob"))
    outboard("use", secure.address)
    assert who() == f"ada@{secure.address}"


def test_a_damaged_login_is_named_and_then_set_aside(outboard, team):
    login.path().parent.mkdir()
    login.path().write_text('{"token": "ob_precious"')
    assert str(login.path()) in outboard("ls", status=1)
    outboard("login", invitation(team, "ada"))
    (aside,) = login.path().parent.glob("login.damaged-*")
    assert "ob_precious" in aside.read_text()


def test_a_login_that_was_edited_by_hand_works_or_names_the_field(outboard, secure):
    outboard("login", invitation(secure, "ada"))
    stored = json.loads(login.path().read_text())
    login.path().write_text(json.dumps(stored | {"port": str(stored["port"])}))
    assert who() == who(secure.address) == f"ada@{secure.address}"
    for name, value in [("port", "http"), ("port", 70000), ("host", 1), ("insecure", "false")]:
        login.path().write_text(json.dumps(stored | {name: value}))
        with pytest.raises(ob.InvalidArgumentError, match=f'login in .*"{name}" must be'):
            who()


def test_a_login_can_be_chosen_by_its_user(outboard, team):
    for user in ("ada", "bob"):
        outboard("login", invitation(team, user))
    outboard("use", "ada")
    assert who() == f"ada@{team.address}"


def wrapped(word, separator):
    return separator.join(word[start : start + 70] for start in range(0, len(word), 70))


@pytest.mark.parametrize(
    "paste",
    [
        lambda word: f"outboard login {wrapped(word, chr(10))}\n",
        lambda word: "Hi Ada,\r\n\r\n> " + wrapped(word, "\r\n> ") + "\r\n\r\nCheers, Bob",
        lambda word: f"\u201c{wrapped(word, chr(0x200B))}\u201d.",
        lambda word: f"`{word}`",
        lambda word: word[:40] + " " + word[40:].replace("-", " -"),
    ],
)
def test_an_invitation_as_it_is_pasted(outboard, secure, paste):
    text = paste(invitation(secure, "ada"))
    assert "logged in" in outboard("login", text)
    assert "logged in" in outboard("login", *text.split())
    assert "logged in" in outboard("login", input=text.encode("utf-8-sig"))
    assert "logged in" in outboard("login", input=text.encode("utf-16"))


def test_a_terminal_takes_all_lines_of_a_paste_and_shows_none(outboard, secure):
    word, (ours, theirs) = invitation(secure, "ada"), os.openpty()
    command = [sys.executable, "-m", "outboard", "login"]
    with subprocess.Popen(command, stdin=theirs, stderr=subprocess.PIPE) as process:
        assert process.stderr.read(5) == b"Paste"
        os.write(ours, f"{wrapped(word, chr(10))}\n".encode())
        assert process.wait(60) == 0
    assert select.select([ours], [], [], 0)[0] == []
    os.close(ours), os.close(theirs)
    assert who() == f"ada@{secure.address}"


def test_what_is_no_invitation_or_token_is_named(outboard, secure):
    word = invitation(secure, "ada")
    assert "paste them all there" in outboard("login", word[:70], status=1)
    assert "starts with ob1_" in outboard("login", secure.token("ada"), status=1)
    assert "--trst" in outboard("login", word, "--trst", status=2)
    with pytest.raises(ob.InvalidArgumentError, match="is an invitation"):
        ob.connect(secure.address, word)


def test_a_token_from_a_file_of_settings(team):
    assert who(team.address, f'\ufeff"{team.token("ada")}"\r\n') == f"ada@{team.address}"


SAVED = [
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    lambda text: f"subject=CN=caf\xe9\n{text.rstrip()}".encode("latin-1"),
]


@pytest.mark.parametrize(
    "save",
    [
        *SAVED,
        lambda text: textwrap.indent(text, "> ").encode(),
        lambda text: text.replace("\n", " ").encode(),
    ],
)
def test_a_certificate_as_it_is_saved(secure, certificate, tmp_path, monkeypatch, save):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "box.pem").write_bytes(save(certificate))
    assert secure.connect("ada", trust="~/box.pem").user == "ada"


@pytest.mark.parametrize("save", SAVED)
def test_a_servers_own_files_as_they_are_saved(outboard, secure, tmp_path, monkeypatch, save):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("certificate.pem", "key.pem"):
        (tmp_path / name).write_bytes(save((secure.data / "tls" / name).read_text()))
    identity = certificates.given_identity(tmp_path / "certificate.pem", tmp_path / "key.pem")
    assert identity == certificates.own_identity(secure.data)
    assert "is serving" in outboard(
        "health", "--listen", secure.address, "--cert=~/certificate.pem"
    )


def test_a_bad_certificate_is_named(secure, certificate, tmp_path):
    lines = certificate.splitlines()
    for data, cause in [
        (ssl.PEM_cert_to_DER_cert(certificate), "-inform der"),
        ("\n".join(lines[:2] + lines[3:]).encode(), "is damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        (tmp_path / "box.pem").write_bytes(data)
        with pytest.raises(ob.InvalidArgumentError, match=cause):
            secure.connect("ada", trust=tmp_path / "box.pem")


def test_a_tilde_in_a_variable_is_the_home_folder(outboard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    outboard("user", "add", "ada", env={"OUTBOARD_DATA": "~/data"})
    assert outboard("user", "list", "--data", tmp_path / "home/data") == "ada\n"
    outboard("user", "add", "bob", "--data", "./~/old")
    assert outboard("user", "list", "--data=~/old") == "bob\n"


@pytest.fixture
def system_resolver(monkeypatch):
    """Knows NAME, which no DNS server does. Only its second address has a server."""

    def getaddrinfo(host, port, **_):
        if host != NAME:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            (socket.AF_INET6, socket.SOCK_STREAM, 6, "", ("::1", port, 0, 0)),
            (socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port)),
        ]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    for variable in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(variable, raising=False)


def by_name(server):
    return server.address.replace("127.0.0.1", NAME)


def test_a_name_that_only_the_system_knows(system_resolver, outboard, team, secure):
    assert who(by_name(team), team.token("ada"), insecure=True) == f"ada@{by_name(team)}"
    assert who(by_name(secure), secure.token("ada"), trust=secure.data / "tls/certificate.pem")
    assert "is serving" in outboard("health", "--listen", by_name(secure), "--data", secure.data)
    with pytest.raises(ob.UnavailableError, match=r"the name typo\.invalid does not resolve"):
        ob.connect("typo.invalid")


def test_a_certificate_is_checked_against_the_name_not_the_address(system_resolver, tmp_path):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    for file, text in zip((key, cert), certificates.self_signed(NAME), strict=True):
        file.write_bytes(text)
    with servers.TeamServer(tmp_path / "data", "--cert", cert, "--key", key) as server:
        assert who(by_name(server), server.token("ada"), trust=cert) == f"ada@{by_name(server)}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(globals(), "NAME", "other.invalid")
            with pytest.raises(ob.AuthenticationError, match="not one that this client trusts"):
                who(by_name(server), server.token("ada"), trust=cert)


def test_a_proxy_looks_names_up_itself(system_resolver, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    assert dialing.is_left_to_grpc(NAME)
    monkeypatch.setenv("no_proxy", "localhost,.invalid")
    assert not dialing.is_left_to_grpc(NAME)
