"""Writes the lock files from pyproject.toml, and checks that each resolves on every supported platform.

A lock holds names and exact versions only, so that it installs from any mirror.
Existing pins are kept where they still fit; `--upgrade` is passed on to uv.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLCHAINS = ("cuda", "llama-cpp", "lm-eval", "modelopt", "vllm")
PLATFORMS = ("x86_64-manylinux_2_35", "aarch64-manylinux_2_35", "aarch64-apple-darwin")
# The first is compiled. The others are plain Python, but published only as source.
WITHOUT_WHEELS = ("llama-cpp-python", "langdetect", "rouge-score", "sqlitedict", "word2number")
HEADER = "# Generated from pyproject.toml by `make locks`.\n"


def resolve(requirements: str, *options: str) -> str:
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--python-version", "3.11"]
    return subprocess.run(
        [*command, "--no-header", "--no-annotate", *options],
        input=requirements,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"},
    ).stdout


def write_lock(lock: Path, requirements: list[str]) -> None:
    pins = resolve("\n".join(requirements), "--universal", "--output-file", str(lock), *sys.argv[1:])
    lock.write_text(HEADER + pins)
    for platform in PLATFORMS:
        wheels_only = ("--only-binary", ":all:", "--no-binary", ",".join(WITHOUT_WHEELS))
        resolve(pins, "--python-platform", platform, *wheels_only)
        print(f"{lock.relative_to(ROOT)} resolves for {platform}")


def main() -> None:
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = pyproject["dependency-groups"]
    write_lock(ROOT / "requirements.lock", pyproject["project"]["dependencies"] + groups["dev"])
    for name in TOOLCHAINS:
        folder = ROOT / "configs" / "toolchains"
        (folder / f"{name}.in").write_text(HEADER + "\n".join(groups[name]) + "\n")
        write_lock(folder / f"{name}.lock", groups[name])


if __name__ == "__main__":
    main()
