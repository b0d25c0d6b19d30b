import runpy

from support import servers


def test_the_page_lists_the_operators_of_today(client):
    """If not, run scripts/operator_table.py. The rest of the page depends on onnx's release."""
    script = runpy.run_path(servers.ROOT / "scripts/operator_table.py")
    operators = client.operators()

    def rows(text):
        return [line for line in text.splitlines() if line.startswith("| `")]

    listed = rows(script["PAGE"].read_text(encoding="utf-8"))
    assert listed == rows(script["render"](operators))
    assert len(listed) == len(operators)
