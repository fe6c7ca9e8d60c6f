"""A whole format in one file, to test the Format interface and the flows in seconds.

The variant FAKE_N is a text file with the first N words of an answer. The fake engine replies with them.
"""

from dataclasses import dataclass, replace

from quantship.api.artifact import Artifact
from quantship.api.findings import Finding, report_of
from quantship.api.formats import Built, Format, VariantSpec
from quantship.core.errors import ToolError
from quantship.core.step import Step, StoredFile
from quantship.core.store import hash_user_files
from quantship.corpus.text import Corpus, Text

ANSWER = "Air scatters blue light more than red light, so blue light reaches the eye from all over the sky."


@dataclass(frozen=True)
class FakeArtifact(Artifact):
    file: StoredFile

    @property
    def path(self):
        return self.file.path

    @property
    def release_files(self):
        return {self.path.name: self.file}

    def relocated(self, folder, files):
        return replace(self, file=files[self.path.name])


class FakeFormat(Format):
    artifact_type = FakeArtifact
    repo_kinds = ("FAKE",)

    def parse(self, variant):
        return VariantSpec("FAKE", (variant,), builds_in_parallel=True) if variant.startswith("FAKE_") else None

    def build(self, variant, context):
        if variant == "FAKE_CRASH":
            raise ToolError("The fake quantizer crashed.", "Choose another variant.")
        model, words = context.checkpoint.name, ANSWER.split()[: int(variant.removeprefix("FAKE_"))]
        file = _store_text(context, Step("quantize", model, variant, {}), f"{model}-{variant}.fake", " ".join(words))
        return Built(FakeArtifact(model, variant, file))

    def open(self, home, path):
        if path.suffix != ".fake":
            return None
        (sha256,) = hash_user_files(home, [path], "read the file")
        return FakeArtifact(*path.stem.rsplit("-", 1), StoredFile(path, path.stat().st_size, sha256))

    def inspect(self, artifact, context, *, is_ours=True):
        is_empty = not artifact.path.read_text()
        return report_of([Finding(check="file", severity="error", message="The file is empty.")] if is_empty else [])

    def render_corpus(self, context, documents):
        """The default needs a toolchain with transformers."""
        file = _store_text(context, Step("corpus", context.checkpoint.name, "", {}), "evaluation.txt", ANSWER)
        return Corpus(None, Text("built-in", file, 2, 512))


def _store_text(context, step, name, text):
    def write(job):
        job.run("echo", ["echo", "writing", name])
        (job.folder / name).write_text(text)

    return context.store.run(step, write).files[name]


FAKE_FORMAT = FakeFormat()
