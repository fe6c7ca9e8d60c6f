"""Where things live. The environment is read on each call, never at import."""

import os
from pathlib import Path

import platformdirs

from quantship import configs
from quantship.errors import InputError

CONFIGS = Path(configs.__file__).parent
HEADERS_ONLY = "headers-only"
"""In the home: what low-disk mode leaves of the files that it has uploaded."""


def home_folder() -> Path:
    return _folder("QUANTSHIP_HOME", platformdirs.user_data_path("quantship"))


def toolchains_folder() -> Path:
    return _folder("QUANTSHIP_TOOLCHAINS", platformdirs.user_cache_path("quantship") / "toolchains")


def locks_folder() -> Path:
    return _folder("QUANTSHIP_LOCKS", toolchains_folder() / "devices")


def _folder(variable: str, default: Path) -> Path:
    folder = Path(os.environ.get(variable) or default).expanduser().resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot use {folder}: {error.strerror}.", f"Set {variable} to a folder that you can write to."
        ) from error
    return folder
