import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports(paths):
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    return names | {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}


def starting_with(names, *prefixes):
    return sorted(name for name in names if name.startswith(prefixes))


def test_imports_run_one_way():
    outside = {"cli", "flows", "tasks", "scripts", "__main__.py"}
    package = ROOT / "src" / "quantship"
    library = imports(path for path in package.rglob("*.py") if not outside & set(path.relative_to(package).parts))
    assert starting_with(library, "prefect", "torch", "quantship.cli", "quantship.flows", "quantship.tasks") == []
    assert starting_with(imports((ROOT / "tasks").glob("*.py")), "quantship.cli", "quantship.flows") == []
    assert starting_with(imports((ROOT / "flows").glob("*.py")), "quantship.cli") == []


def test_a_sub_package_imports_only_from_its_own_tier_and_those_below():
    rows = re.findall(r"^\| (\d+) \| `(\w+)/`", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)
    tiers, package = {name: int(tier) for tier, name in rows}, ROOT / "src" / "quantship"
    assert tiers.keys() == {path.parent.name for path in package.glob("*/__init__.py")} - {
        "cli",
        "configs",
        "flows",
        "tasks",
    }
    for name, tier in tiers.items():
        used = {module.split(".")[1] for module in starting_with(imports((package / name).rglob("*.py")), "quantship.")}
        assert [other for other in used if tiers.get(other, 0) > tier] == [], name
