"""What the import contracts in pyproject.toml cannot hold."""

import ast
import re
from collections import defaultdict

from tests.servers import ROOT


def test_no_two_classes_of_the_server_share_a_name():
    homes = defaultdict(list)
    for path in (*(ROOT / "engines").rglob("*.py"), *(ROOT / "service").rglob("*.py")):
        if "tools" not in path.relative_to(ROOT).parts:
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ClassDef):
                    homes[node.name].append(path.name)
    assert len(homes) > 200
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_the_walk_through_a_request_names_what_is_there():
    page = (ROOT / "docs" / "architecture.md").read_text()
    steps = re.findall(r"(?m)^\| \d+ \| `(.+?)` \| `(\w+)`", page)
    assert len(steps) > 15
    for file, name in steps:
        assert name in {getattr(node, "name", None) for node in ast.parse((ROOT / file).read_bytes()).body}, file
