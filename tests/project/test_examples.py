import re
import subprocess
import sys
import tomllib

import pytest

import outboard as ob
from support import servers


def test_the_demo_learns_digits_on_the_server_that_it_is_given(server, client, device):
    if device == "emulated":
        pytest.skip("too slow on the stand-in for a GPU")
    servers.need_module("sklearn")
    before = client.workspaces()
    script = (servers.ROOT / "examples/digits.py").read_text()
    printed = servers.run_python(script, env=server.environment)
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 97
    assert f"device: {client.device}" in printed
    assert client.workspaces() == before


PAGES = [servers.ROOT / "README.md", *sorted((servers.ROOT / "docs").rglob("*.md"))]


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


# The tutorial sets up a server of its own, so test_tutorial.py runs it.
WITH_EXAMPLES = [page for page in PAGES if python_in(page) and page.name != "tutorial.md"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_in_the_docs_run(page, tmp_path):
    """A page's blocks are one script. A comment such as `# prints: 3` is checked."""
    script = python_in(page)
    if "import torch" in script:
        servers.need_module("torch")
    with servers.TeamServer(tmp_path / "data") as server:
        printed = servers.run_python(script, env=server.environment("ada"), cwd=tmp_path)
    assert printed.splitlines() == re.findall(r"# prints: (.*)", script)


def test_the_readme_names_all_that_the_client_depends_on():
    project = tomllib.loads((servers.ROOT / "pyproject.toml").read_text())["project"]
    readme = (servers.ROOT / "README.md").read_text()
    listed = re.search(r"The client depends on (.*?)\.", readme, re.S)[1].lower()
    needed = {re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]}
    assert set(re.split(r",\s|\sand\s", listed)) == needed


def test_the_readme_s_picture_can_be_made_again_and_loads_nothing(tmp_path):
    script = servers.ROOT / "scripts/top_picture.py"
    subprocess.run([sys.executable, script, tmp_path / "top.svg"], check=True, capture_output=True)
    for picture in (tmp_path / "top.svg", servers.ROOT / "docs/images/top.svg"):
        drawing = picture.read_text()
        assert "ada/classifier" in drawing
        assert not re.search(r"url\((?!#)|href|@import", drawing)


def test_the_reference_names_all_that_is_exported():
    exported = {
        name
        for name, value in vars(ob).items()
        if not name.startswith("_") and not isinstance(value, type(sys))
    }
    documented = {
        word for page in PAGES for word in re.findall(r"`(?:ob\.)?(\w+)", page.read_text())
    }
    assert exported - documented == set()


def test_the_client_imports_nothing_of_the_server():
    code = "import sys, outboard, outboard.cli; print(*{m.split('.')[0] for m in sys.modules})"
    heavy = {"outboard_server", "outboard_kernels", "scipy", "cupy", "onnx", "torch", "psutil"}
    assert heavy & set(servers.run_python(code).split()) == set()


def test_the_kernels_import_neither_grpc_nor_the_other_packages():
    code = "import sys, outboard_kernels.cuda.backend; print(*sys.modules)"
    assert {"grpc", "outboard", "outboard_server", "cupy"} & set(
        servers.run_python(code).split()
    ) == set()
