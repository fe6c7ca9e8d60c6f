"""Prints the version of this interpreter's vLLM, its parsers and a hash of its installation, without importing it."""

import ast
import hashlib
import json
from importlib import metadata, util
from pathlib import Path

_REGISTRIES = {
    "tools": ("tool_parsers", "entrypoints/openai/tool_parsers"),
    "reasoning": ("reasoning",),
}


def list_parsers(package: Path) -> "dict[str, list[str]]":
    """Read the names in vLLM's tables of parsers. Releases before 0.11.1 have no such tables."""
    parsers: dict[str, list[str]] = {}
    for kind, folders in _REGISTRIES.items():
        files = [path for folder in folders if (path := package / folder / "__init__.py").is_file()]
        for node in (node for path in files for node in ast.parse(path.read_bytes()).body):
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and isinstance(node.value, ast.Dict):
                keys = [key.value for key in node.value.keys if isinstance(key, ast.Constant)]
                parsers.setdefault(kind, []).extend(map(str, keys))
    return parsers


def main() -> None:
    spec = util.find_spec("vllm")
    if not spec or not spec.origin:
        raise SystemExit("vLLM is not installed here.")
    packages = sorted({f"{package.name}=={package.version}" for package in metadata.distributions()})
    digest = hashlib.sha256(" ".join(packages).encode())
    # An editable or patched installation changes under one version.
    folder = Path(spec.origin).parent
    for path in sorted(folder.rglob("*.py")):
        digest.update(path.read_bytes())
    digest.update(str([(path.name, path.stat().st_size) for path in sorted(folder.rglob("*.so"))]).encode())
    print(json.dumps({"vllm": metadata.version("vllm"), "digest": digest.hexdigest(), "parsers": list_parsers(folder)}))


if __name__ == "__main__":
    main()
