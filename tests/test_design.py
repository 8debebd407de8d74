import ast
import re

from helpers import ROOT


def test_imports_point_one_way():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
    place = {name: k for k, name in enumerate(re.findall(r"`(\w+)/?`", " ".join(rows)))}
    for file in (path for path in (ROOT / "gpmpi").rglob("*.py") if not path.stem.startswith("__")):
        own = file.relative_to(ROOT).parts[1].removesuffix(".py")
        nodes = (
            node
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.ImportFrom)
        )
        for used in (
            node.module.split(".")[1] for node in nodes if node.module.startswith("gpmpi.")
        ):
            assert place[used] <= place[own], f"{file} imports {used}"
