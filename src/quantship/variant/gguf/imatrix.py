"""The importance matrix: computed from the calibration text, or the user's own."""

from pathlib import Path

from quantship.corpus.text import Text
from quantship.files import link_or_copy
from quantship.process import Job, Meter
from quantship.store.hashes import hash_user_files
from quantship.store.step import Step, StoredFile
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.variant.gguf.artifact import Artifact

# Both names are written into the files that are made from them, so they never vary.
IMATRIX_NAME = "imatrix.gguf"
_TEXT_NAME = "calibration.txt"


def compute_imatrix(store: Store, llama: LlamaCpp, baseline: Artifact, text: Text) -> StoredFile:
    def run(job: Job) -> None:
        link_or_copy(text.file.path, job.folder / _TEXT_NAME)
        files = ["--model", baseline.path, "--file", _TEXT_NAME, "--output", IMATRIX_NAME]
        sizes = ["--ctx-size", text.chunk_tokens, "--batch-size", text.chunk_tokens, "--chunks", text.chunks]
        # Forks from before this flag spell the template's markers out.
        markers = ["--parse-special"] if "--parse-special" in llama.usage("llama-imatrix") else []
        command = [llama.tool("llama-imatrix"), *files, *sizes, *markers, *llama.runtime_flags]
        with llama.exclusive():
            job.run("llama-imatrix", command, meter=Meter(r"\[(?P<done>\d+)\]\d", text.chunks))
        (job.folder / _TEXT_NAME).unlink()
        if not (job.folder / IMATRIX_NAME).is_file():
            raise job.failure("llama-imatrix wrote no file.")

    inputs = {"baseline": baseline.digest, "calibration text": text.inputs, "engine": llama.engine_key, "method": 1}
    return store.run(Step("imatrix", baseline.model, "", inputs), run).files[IMATRIX_NAME]


def own_imatrix(store: Store, path: Path) -> StoredFile:
    (sha256,) = hash_user_files(store.home, [path], "read the importance matrix")
    return StoredFile(path, path.stat().st_size, sha256)
