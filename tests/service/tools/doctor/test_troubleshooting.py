import ast
import re

from tests.servers import ROOT


def test_each_symptom_that_the_manual_quotes_is_a_text_of_the_product():
    sources = [path for package in ("engines", "service") for path in (ROOT / package).rglob("*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_bytes())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    page = (ROOT / "docs" / "troubleshooting.md").read_text(encoding="utf-8")
    symptoms = [line.split("|")[1] for line in page.splitlines() if line.startswith("|")]
    quoted = [words for symptom in symptoms for words in re.findall("`(.+?)`", symptom)]
    assert len(quoted) > 30
    assert [words for words in quoted if words not in texts] == []
