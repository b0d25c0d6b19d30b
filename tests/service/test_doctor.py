"""`outboard doctor`, on boxes and laptops that are sound or have something wrong."""

import datetime
import json
import shutil
import socket
import subprocess
import sys

import pytest
from click.testing import CliRunner

from outboard.cli import main
from outboard_protocol import server_extra
from outboard_server.commands.doctor import gpus, installation
from outboard_server.commands.doctor.installation import NvidiaDriver
from outboard_server.state.access import certificates
from support import servers
from support.host_gpu import HostDriver


def run(*arguments, **environment):
    """The exit status, and by subject each finding's verdict and words."""
    result = CliRunner().invoke(main, ["doctor", "--json", *map(str, arguments)], env=environment)
    findings = {}
    for finding in json.loads(result.stdout):
        words = f"{finding['verdict']}: {finding['fact']} {finding['advice']}"
        findings[finding["subject"]] = f"{findings.get(finding['subject'], '')}{words}"
    return result.exit_code, findings


@pytest.fixture(autouse=True)
def _no_login(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTBOARD_LOGIN_FILE", str(tmp_path / "login"))


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with servers.TeamServer(tmp_path_factory.mktemp("data"), "--tls") as server:
        yield server


@pytest.mark.parametrize(
    ("version", "status", "words"),
    [
        (12040, 0, "ok       driver       NVIDIA's driver runs CUDA up to 12.4"),
        (11080, 0, "up to 11.8, and Outboard needs 12"),
        (13000, 100, "finds no card"),
        (13000, 803, "reboot"),
    ],
)
def test_the_driver_is_asked_directly(tmp_path, version, status, words):
    environment = servers.with_fake_nvidia_driver(tmp_path, version, status)
    command = [sys.executable, "-m", "outboard", "doctor"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert words in done.stdout
    assert (done.returncode, done.stderr) == (1, "")


def extra(cuda):
    names = [
        f"cupy-cuda{cuda}x",
        f"nvidia-cudnn-cu{cuda}",
        "nvidia-cudnn-frontend",
        "nvmath-python",
    ]
    return dict.fromkeys(names, "1.0") | {"cuda-bindings": f"{cuda}.1"}


@pytest.mark.parametrize(
    ("installed", "driver", "verdict", "words"),
    [
        (extra(12), 12, "ok", "cupy-cuda12x 1.0"),
        (extra(12), 13, "ok", "cupy-cuda12x 1.0"),
        (extra(13), 14, "ok", "cupy-cuda13x 1.0"),
        ({}, 12, "problem", "pip install '.[cuda12]'"),
        ({}, 13, "problem", "pip install '.[cuda13]'"),
        (extra(13), 12, "problem", "pip install '.[cuda12]'"),
        (extra(12) | extra(13), 13, "problem", "overwritten each other"),
        (extra(12) | {"nvidia-cudnn-cu13": "9"}, 13, "problem", "overwritten each other"),
        (extra(12) | {"cuda-bindings": "13.0"}, 13, "problem", "cuda-bindings is 13.0"),
        ({"cupy-cuda12x": "14"}, 13, "problem", "missing: cuda-bindings, nvidia-cudnn-cu12"),
    ],
)
def test_the_packages_must_suit_the_driver_and_each_other(installed, driver, verdict, words):
    finding = installation.check_packages(installed, NvidiaDriver((driver, 0), 0))
    assert finding.verdict == verdict
    assert words in finding.fact + finding.advice


@pytest.fixture
def card(monkeypatch):
    """A box with sound packages, and the stand-in for a GPU."""
    servers.need(shutil.which("g++"), "g++")
    driver = HostDriver()
    monkeypatch.setattr(installation, "nvidia_driver", lambda: NvidiaDriver((13, 0), 0))
    monkeypatch.setattr(installation, "installed_versions", lambda: extra(13))
    monkeypatch.setattr(gpus, "find_gpus", lambda cache: {"cuda:0": lambda: driver})
    monkeypatch.setattr(gpus, "_BANDWIDTH_BYTES", 1 << 20)
    return driver


def test_a_sound_box_passes_and_is_left_as_it_was(card, tmp_path):
    status, findings = run("--data", tmp_path / "new" / "data")
    assert status == 0
    assert [*findings] == [
        "driver", "packages", "card", "self-test", "bandwidth", "data folder", "users",
        "certificate",
    ]  # fmt: skip
    assert "B/s to cuda:0" in findings["bandwidth"]
    assert not any(tmp_path.iterdir())


def test_a_card_that_computes_wrongly_is_a_problem(card):
    card.gemm = lambda step, addresses: None
    status, findings = run()
    assert status == 1
    assert findings["self-test"].startswith("problem: cuda:0 fails in cuBLAS in float64")
    assert "bandwidth" not in findings


def test_the_data_folder(tmp_path):
    (tmp_path / "file").touch()
    status, findings = run("--device", "cpu", "--data", tmp_path / "file" / "data")
    assert (status, "cannot be written" in findings["data folder"]) == (1, True)
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    assert "is mounted" in run("--device", "cpu", "--data", tmp_path / "link")[1]["data folder"]
    tmp_path.chmod(0o755)
    status, findings = run("--device", "cpu", "--data", tmp_path)
    assert (status, "chmod 700" in findings["data folder"]) == (0, True)
    assert "a reboot" in run("--device", "cpu", "--data", "/dev/shm/absent")[1]["data folder"]


def test_what_would_stop_a_server_from_starting(tmp_path):
    (tmp_path / "users.sqlite").write_text("junk" * 100)
    status, findings = run("--device", "cpu", "--data", tmp_path, OUTBOARD_QUOTA="lots")
    assert status == 1
    assert "not a database" in findings["users"]
    assert "OUTBOARD_QUOTA" in findings["settings"]


@pytest.mark.parametrize(("choice", "status"), [("auto", 0), ("cuda", 1)])
def test_a_box_without_a_gpu_is_a_problem_only_if_one_is_asked_for(monkeypatch, choice, status):
    monkeypatch.setattr(installation, "nvidia_driver", lambda: None)
    monkeypatch.setattr(installation, "installed_versions", dict)
    assert run("--device", choice)[0] == status


@pytest.mark.parametrize(
    ("days", "words"), [(100, "ok: "), (5, "warning: "), (1, "problem: expired")]
)
def test_a_certificate_that_expires(tmp_path, monkeypatch, days, words):
    monkeypatch.setattr(certificates, "_LIFETIME", datetime.timedelta(days))
    certificates.own_identity(tmp_path)
    finding = run("--device", "cpu", "--data", tmp_path)[1]["certificate"]
    assert finding.startswith(words.split()[0])
    assert words.split()[-1] in finding


def test_a_certificate_with_another_key(tmp_path):
    (tmp_path / "cert").write_bytes(certificates.self_signed("box").chain)
    (tmp_path / "key").write_bytes(certificates.self_signed("box").key)
    status, findings = run(
        "--device", "cpu", "--cert", tmp_path / "cert", "--key", tmp_path / "key"
    )
    assert (status, "is not the key of" in findings["certificate"]) == (1, True)


@pytest.fixture
def laptop(monkeypatch, team):
    monkeypatch.setattr(server_extra, "missing_modules", lambda: ["onnx"])
    trust = str(team.data / "tls" / "certificate.pem")
    return {"OUTBOARD_ADDRESS": team.address, "OUTBOARD_TRUST": trust}


def test_a_laptop_measures_its_link_and_leaves_nothing_behind(laptop, team):
    ada = team.connect("ada", trust=laptop["OUTBOARD_TRUST"])
    ada.workspace("outboard-doctor-0123456789abcdef")  # as a doctor that was killed leaves it
    ada.workspace("outboard-doctor-notes")
    status, findings = run(**laptop, OUTBOARD_TOKEN=team.token("ada"))
    assert (status, [*findings]) == (0, ["login", "round trip", "transfer"])
    assert findings["login"].startswith(f"ok: ada at {team.address}")
    assert ada.workspaces() == ["outboard-doctor-notes"]


def test_a_laptop_is_told_what_to_do_about_its_login(laptop, request):
    request.addfinalizer((unused := socket.socket()).close)
    unused.bind(("127.0.0.1", 0))
    closed = f"127.0.0.1:{unused.getsockname()[1]}"
    for environment, advice in [
        ({}, "paste an invitation"),
        (laptop | {"OUTBOARD_TOKEN": "stale"}, "OUTBOARD_TOKEN"),
        ({"OUTBOARD_ADDRESS": closed, "OUTBOARD_TOKEN": "x"}, "outboard health"),
    ]:
        status, findings = run(**environment)
        assert (status, advice in findings["login"]) == (1, True)


@pytest.mark.parametrize("text", ["sm_70", "SM_70", "70", "7.0"])
def test_an_old_architecture_is_named_however_it_is_typed(text):
    status, findings = run("--plan-for", text)
    assert (status, "compute capability 7.0" in findings["card"]) == (1, True)
