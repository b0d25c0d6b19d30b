"""Follows the tutorial as a reader would, with the box and the laptop both on loopback."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tomllib

from safetensors.numpy import load_file

from support import servers

TUTORIAL = (servers.ROOT / "docs/tutorial.md").read_text()


def steps_in(text):
    """Each step is a shell block, or a session of Python, which a block that imports starts."""
    steps = []
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.S | re.M):
        if language == "python" and not code.startswith("import "):
            code = steps.pop()[1] + code
        steps.append((language, code))
    return steps


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def as_arguments(command):
    return [sys.executable, "-m", *shlex.split(command)]


@contextlib.contextmanager
def serving(command, environment):
    with subprocess.Popen(
        as_arguments(command), env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            assert server.stdout.readline().startswith("listening on ")
            yield
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def test_the_tutorial_works_from_start_to_end(tmp_path):
    servers.need_module("sklearn")
    address = free_address()
    text = re.sub(r"(gpu-box|0\.0\.0\.0):7460", address, TUTORIAL)
    environment = os.environ | {
        "OUTBOARD_DATA": str(tmp_path / "data"),
        "OUTBOARD_LOGIN_FILE": str(tmp_path / "login"),
        "OUTBOARD_DEVICE": "cpu",
        "OUTBOARD_TLS": "1",  # This is the default anywhere but on loopback.
    }
    printed = {}  # By each command's name.
    with contextlib.ExitStack() as server:
        for language, code in steps_in(text):
            if language == "python":
                output = servers.run_python(code, env=environment, cwd=tmp_path)
                assert output.splitlines() == re.findall(r"# prints: (.*)", code)
            elif code.startswith("outboard serve"):
                server.close()  # The reader presses Ctrl-C before starting it again.
                server.enter_context(serving(code, environment))
            elif "pip install" not in code:  # scripts/test-install tests installing.
                name = code.split()[1]
                printed[name] = subprocess.check_output(
                    as_arguments(code),
                    input=printed["user"] if name == "login" else "",
                    env=environment,
                    cwd=tmp_path,
                    text=True,
                )

    assert printed["doctor"].endswith("No problem found.\n")
    assert printed["user"].startswith("outboard login ob1_")
    assert printed["login"] == f"logged in to {address} as ada\n"
    assert re.search(r"ada/digits +train_more +\w+ +[\d,]+/1,000,000", printed["top"])
    assert load_file(tmp_path / "hidden.safetensors")["hidden.weight"].shape == (128, 64)


def test_the_extras_that_the_manual_installs_exist():
    project = tomllib.loads((servers.ROOT / "pyproject.toml").read_text())["project"]
    pages = [servers.ROOT / "README.md", *servers.ROOT.glob("docs/**/*.md")]
    extras = {extra for page in pages for extra in re.findall(r"'\.\[(\w+)]'", page.read_text())}
    assert "server" in extras
    assert extras <= set(project["optional-dependencies"])
