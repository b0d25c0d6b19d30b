"""TLS, invitations and the stored login. Only loopback is ever bound or dialled."""

import dataclasses
import json
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import outboard as ob
from outboard._src.transport import login
from outboard_protocol import invitations
from outboard_protocol.credentials import Credentials
from outboard_protocol.pem import PINNED_NAME
from outboard_server.commands.options import uses_tls
from outboard_server.state.access import certificates
from support import servers


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("secure"), "--tls") as server:
        yield server


@pytest.fixture
def invite(outboard, request):
    """Adds a user, and gives the words that follow `outboard` in their line."""

    def invite(server, *options, address=None):
        name = request.node.name[:60]
        words = ["user", "add", name, "--data", server.data, "--invite", address or server.address]
        (line,) = outboard(*words, *options).splitlines()
        return line.split()[1:]

    return invite


def write_identity(folder, host):
    files = folder / f"{host}.key", folder / f"{host}.pem"
    for file, text in zip(files, certificates.self_signed(host), strict=True):
        file.write_bytes(text)
    return files


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "gpu-box.invalid"])
def test_both_sides_choose_tls_beyond_loopback_unless_told(host):
    assert uses_tls(host, False, None, False)
    assert not uses_tls(host, False, None, True)
    assert Credentials(host, 1, "token").uses_tls
    assert not Credentials(host, 1, "token", insecure=True).uses_tls


def test_one_line_joins_a_server_and_holds_after_its_restart(secure, outboard, invite):
    assert f"logged in to {secure.address} as test_one" in outboard(*invite(secure, "--tls"))
    assert mode(login.path()) == mode(secure.data / "tls/key.pem") == 0o600
    secure.stop()
    secure.start()
    with ob.connect() as client:
        assert client.workspace("w").function(ob.exp)(0.0) == 1
    assert outboard("ls").split() == ["w"]
    outboard("logout")
    with pytest.raises(ob.InvalidArgumentError, match="outboard login"):
        ob.connect()


def test_the_servers_certificate_holds_for_any_name_of_it(secure, outboard, invite):
    by_name = secure.address.replace("127.0.0.1", "localhost")
    _, word = invite(secure, "--tls", address=by_name)
    assert by_name in outboard("login", input=word)


def test_mix_ups_are_named(team, secure, tmp_path):
    _, impostor = write_identity(tmp_path, PINNED_NAME)
    with pytest.raises(ob.AuthenticationError, match="not one that this client trusts"):
        secure.connect("ada", trust=impostor)
    with pytest.raises(ob.UnavailableError, match="may expect TLS"):
        secure.connect("ada")
    with pytest.raises(ob.UnavailableError, match="answers in plain text"):
        team.connect("ada", trust=impostor)
    (tmp_path / "empty").touch()
    for file in (tmp_path / "missing", tmp_path / "empty", Path(__file__)):
        with pytest.raises(ob.InvalidArgumentError, match="certificate to trust"):
            team.connect("ada", trust=file)


def test_a_given_certificate_must_name_the_host(outboard, invite, tmp_path):
    (key, cert), (other, _) = write_identity(tmp_path, "localhost"), write_identity(tmp_path, "b")
    serve = ["serve", "--data", tmp_path / "data", "--listen", "127.0.0.1:0", "--cert", cert]
    assert "go together" in outboard(*serve, status=2)
    assert "cannot go with" in outboard(*serve, "--key", key, "--insecure", status=2)
    with pytest.raises(ob.InvalidArgumentError, match="is not the key of"):
        certificates.given_identity(cert, other)
    with servers.TeamServer(tmp_path / "data", "--cert", cert, "--key", key) as server:
        by_name = server.address.replace("127.0.0.1", "localhost")
        assert "logged in" in outboard(*invite(server, "--cert", cert, address=by_name))
        with pytest.raises(ob.AuthenticationError, match="not one that this client trusts"):
            server.connect("ada", trust=cert)


def test_a_certificate_from_an_authority_is_not_pinned(outboard, invite, tmp_path):
    key, cert = write_identity(tmp_path, "localhost")
    unsigned = x509.load_pem_x509_certificate(cert.read_bytes())
    authority_key, authority = ec.generate_private_key(ec.SECP256R1()), tmp_path / "authority.pem"
    issuer = x509.Name.from_rfc4514_string("CN=authority")
    validity = unsigned.not_valid_before_utc, unsigned.not_valid_after_utc
    for file, subject, public_key, extension in [
        (authority, issuer, authority_key.public_key(), x509.BasicConstraints(True, None)),
        (cert, unsigned.subject, unsigned.public_key(), unsigned.extensions[0].value),
    ]:
        builder = x509.CertificateBuilder(issuer, subject, public_key, 1, *validity)
        signed = builder.add_extension(extension, False).sign(authority_key, hashes.SHA256())
        file.write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    with servers.TeamServer(tmp_path / "data", "--cert", cert, "--key", key) as server:
        by_name = server.address.replace("127.0.0.1", "localhost")
        line = invite(server, "--cert", cert, address=by_name)
        assert invitations.decode([line[-1]]).trusted == ""
        assert "logged in" in outboard(*line, "--trust", authority)


def test_a_login_is_checked_before_it_is_stored(team, outboard, invite):
    _, flag, word = invite(team, "--insecure")
    revoked = dataclasses.replace(invitations.decode([word]), token="ob_old")
    assert "add --insecure" in outboard("login", word, status=2)
    assert "not a whole invitation" in outboard("login", flag, word[:-3], status=1)
    assert "revoked" in outboard("login", flag, invitations.encode(revoked), status=1)
    assert not login.path().exists()
    assert "logged in" in outboard("login", flag, word)


def test_arguments_come_first_and_a_stored_token_goes_to_its_own_address_only(
    team, secure, outboard, invite, monkeypatch
):
    outboard(*invite(secure, "--tls"))
    with pytest.raises(ob.AuthenticationError, match="needs a token"):
        ob.connect(team.address)
    monkeypatch.setenv("OUTBOARD_TOKEN", secure.token("ada"))
    with ob.connect() as ada, ob.connect(token=secure.token("bob")) as bob:
        assert (ada.user, bob.user) == ("ada", "bob")
    monkeypatch.delenv("OUTBOARD_TOKEN")
    monkeypatch.setenv("OUTBOARD_ADDRESS", team.address)
    with pytest.raises(ob.AuthenticationError, match="needs a token"):
        ob.connect()


def test_grpcurl_works_as_the_docs_say(secure, tmp_path):
    servers.need(shutil.which("grpcurl"), "grpcurl")
    page = (servers.ROOT / "docs/reference/grpc.md").read_text()
    (script,) = (s for s in re.findall(r"```sh\n(.*?)```", page, re.S) if "grpcurl" in s)
    direct = {"OUTBOARD_TRUST": str(secure.data / "tls/certificate.pem"), "no_proxy": "*"}
    done = subprocess.run(
        ["sh", "-ec", script],
        env=secure.environment("curl") | direct,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    assert "outboard.v1.Outboard" in done.stdout.split()
    assert json.loads(done.stdout[done.stdout.rindex("\n{") :])["data"] == "AACAPwAAAEA="
    client = secure.connect("curl", trust=direct["OUTBOARD_TRUST"])
    assert client.workspace("demo").fetch("x").tolist() == [1, 2]
