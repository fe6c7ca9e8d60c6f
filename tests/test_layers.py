import ast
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
