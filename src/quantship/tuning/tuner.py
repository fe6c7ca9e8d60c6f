"""What tuning one model works with."""

from functools import cached_property

from quantship.corpus.text import Corpus, Text
from quantship.fit.predict import predict_quant
from quantship.gate.fidelity import Reference, compute_reference, measure_fidelity
from quantship.recipe.model import GgufSettings, Recipe
from quantship.source.checkpoint import Checkpoint
from quantship.store.step import StoredFile
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import LlamaCpp
from quantship.tuning.menu import Menu
from quantship.tuning.record import Contender
from quantship.variant.gguf.artifact import Artifact, Gguf, read_contents, read_gguf
from quantship.variant.gguf.quantize import quantize
from quantship.variant.names import BASELINE


class Tuner:
    def __init__(
        self,
        store: Store,
        llama: LlamaCpp,
        recipe: Recipe,
        checkpoint: Checkpoint,
        corpus: Corpus,
        bf16: Artifact,
        imatrix: StoredFile | None,
    ) -> None:
        self.store, self.llama, self.recipe = store, llama, recipe
        self.checkpoint, self.corpus, self.bf16, self.imatrix = checkpoint, corpus, bf16, imatrix

    @property
    def calibration(self) -> Text:
        assert self.corpus.calibration
        return self.corpus.calibration

    @property
    def projector_bytes(self) -> int:
        return self.bf16.projector.size_bytes if self.bf16.projector else 0

    @property
    def inputs(self) -> dict[str, object]:
        """No hardware is among them, so that every target gates the builder's file."""
        return {
            "baseline": self.bf16.digest,
            "calibration text": self.calibration.inputs,
            "importance matrix": self.imatrix.sha256 if self.imatrix else None,
            "tensor types": self.recipe.gguf.output_type,
            "tuning": self.recipe.tuning.model_dump(),
            "allow_code": self.recipe.source.allow_code,
            "engine": self.llama.engine_key,
            "Python packages": self.llama.packages_key,
            "method": 1,
        }

    @cached_property
    def menu(self) -> Menu:
        return Menu.of(read_gguf(self.bf16), self.predicted("Q8_0", GgufSettings()), self.recipe.gguf.output_type)

    def predicted(self, name: str, settings: GgufSettings | None = None) -> Gguf:
        bf16 = self.bf16
        return predict_quant(self.store, self.llama, bf16.model, [bf16.path], name, settings or self.recipe.gguf)

    def stock(self, name: str) -> Artifact:
        return quantize(self.store, self.llama, self.bf16, name, self.imatrix, self.recipe.gguf.output_type)

    def reference(self, text: Text) -> Reference:
        kind = self.recipe.gate.reference
        file = (
            self.bf16
            if kind == BASELINE
            else quantize(self.store, self.llama, self.bf16, kind, None, self.recipe.gguf.output_type)
        )
        return compute_reference(self.store, self.llama, file, text)

    def scored(self, file: Artifact) -> Contender:
        """The gate finds these steps done."""
        fidelity = measure_fidelity(self.store, self.llama, file, self.reference(self.corpus.evaluation))
        bits = read_contents(file).bits_per_weight
        return Contender(
            size_bytes=file.size_bytes, bits_per_weight=bits, kld=fidelity.kld, kld_error=fidelity.kld_error
        )
