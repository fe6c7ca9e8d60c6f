"""Remembers the hashes of users' files, so that an unchanged checkpoint is read once."""

from collections.abc import Sequence
from pathlib import Path

from quantship import progress
from quantship.errors import InputError
from quantship.files import sha256_file, sha256_json, write_atomically


def hash_user_files(home: Path, paths: Sequence[Path], title: str) -> list[str]:
    try:
        memos = [_memo(home, path) for path in paths]
        unknown = {path: memo for path, memo in zip(paths, memos, strict=True) if not memo.is_file()}
        if unknown:
            with progress.activity(title) as activity:
                activity.total = sum(path.stat().st_size for path in unknown)
                for path, memo in unknown.items():
                    write_atomically(memo, sha256_file(path, activity.advance))
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.", "Check the file.") from error
    return [memo.read_text() for memo in memos]


def remember_hash(home: Path, path: Path, sha256: str) -> None:
    """For a file that the store has just vouched for."""
    if not (memo := _memo(home, path)).is_file():
        write_atomically(memo, sha256)


def _memo(home: Path, path: Path) -> Path:
    # The change time also moves when a tool restores the modification time.
    status = path.stat()
    identity = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return home / "store" / "hashes" / sha256_json(identity)
