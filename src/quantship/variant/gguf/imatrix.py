"""The importance matrix as a file, and the user's own."""

import itertools
import re
import shutil
from pathlib import Path

from quantship.errors import BadArtifactError
from quantship.process import Job
from quantship.store.hashes import hash_user_files
from quantship.store.step import Step, StoredFile
from quantship.store.store import Store
from quantship.variant.gguf.header import MAGIC, read_header

IMATRIX_NAME = "imatrix.gguf"  # it is written into the files that are made with it, so it never varies
_NAMES_BYTES = 1 << 16


def own_imatrix(store: Store, path: Path) -> StoredFile:
    (sha256,) = hash_user_files(store.home, [path], "read the importance matrix")
    if not (spans := _text_paths(path)):
        return StoredFile(path, path.stat().st_size, sha256)

    def run(job: Job) -> None:
        with shutil.copyfile(path, job.folder / IMATRIX_NAME).open("r+b") as copy:
            for start, text in spans:
                copy.seek(start)
                copy.write(re.split(rb"[/\\]", text)[-1].ljust(len(text), b"\0"))

    step = Step("imatrix", "own", "without folders", {"importance matrix": sha256, "method": 1})
    return store.run(step, run).files[IMATRIX_NAME]


def _text_paths(path: Path) -> list[tuple[int, bytes]]:
    """Where a matrix names its text's folder, which llama-quantize would copy into every file."""
    with path.open("rb") as file:
        head = file.read(_NAMES_BYTES)
        tail_start = file.seek(max(0, path.stat().st_size - _NAMES_BYTES))
        tail = file.read()
    if head.startswith(MAGIC):
        try:
            names = read_header(path).arrays["imatrix.datasets"].read()
        except (BadArtifactError, KeyError):
            return []  # the gate reports a damaged one
        after = head.find(b"imatrix.datasets")
        spans = [(head.find(text, after), text) for text in (str(name).encode() for name in names)]
    else:
        # llama.cpp's earlier format ends with the name, after its length.
        lengths = (n for n in range(1, len(tail) - 4) if tail[-n - 4 : -n] == n.to_bytes(4, "little"))
        spans = [(tail_start + len(tail) - n, tail[-n:]) for n in itertools.islice(lengths, 1)]
    return [(start, text) for start, text in spans if start > 0 and re.search(rb"[/\\]", text)]
