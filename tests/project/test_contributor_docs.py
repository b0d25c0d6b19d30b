"""The pages for contributors quote code and name files, which must still be so."""

import re
import textwrap

import pytest

from support.servers import ROOT

PAGES = ["CONTRIBUTING.md", "docs/architecture.md", "docs/life-of-a-step.md"]
EXCERPTS = re.findall(
    r"(?:<!-- from (\S+) -->\n)? *```python\n(.*?) *```", (ROOT / PAGES[0]).read_text(), re.S
)
FOLDERS = ["benchmarks", "client", "kernels", "protocol", "protos", "scripts", "server", "tests"]


@pytest.mark.parametrize(("path", "code"), EXCERPTS, ids=[path for path, _ in EXCERPTS])
def test_an_excerpt_stands_in_the_file_that_it_names(path, code):
    source = (ROOT / path).read_text()
    assert any(textwrap.indent(textwrap.dedent(code), " " * n) in source for n in (0, 4, 8))


@pytest.mark.parametrize("page", PAGES)
def test_the_files_and_methods_that_a_page_names_exist(page):
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*")]
    listing = "".join(f"{path.as_posix()}{'/' * path.is_dir()}\n" for path in paths)
    listing += "".join(f"/{folder}/\n" for folder in FOLDERS)
    source = "".join(path.read_text() for path in paths if path.suffix == ".py")
    text = (ROOT / page).read_text()
    files = re.findall(r"`(\w[\w/]*(?:\.py|/))`", text)
    methods = re.findall(r"`([A-Z]\w+)\.(\w+)`", text)
    assert files
    assert [name for name in files if f"/{name}\n" not in listing] == []
    assert [
        m for m in methods if f"class {m[0]}" not in source or f"def {m[1]}(" not in source
    ] == []
