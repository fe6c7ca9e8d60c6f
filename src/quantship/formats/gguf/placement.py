"""Decides where a llama.cpp tool loads a model: on one GPU if it fits, or else split as `quantship fit` advises."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from quantship.core.locks import Units, gpu_environment, held_gpus, lock_cores, lock_gpus
from quantship.core.machine import free_gpu_bytes, free_memory_bytes
from quantship.core.process import Command, Job, Meter
from quantship.corpus.text import Text
from quantship.formats.gguf.artifact import GgufArtifact
from quantship.formats.gguf.memory import read_artifact_layout
from quantship.formats.gguf.toolchain import LlamaCpp
from quantship.memory.layout import Workload
from quantship.memory.placer import Placer, list_offload_flags
from quantship.memory.split import Placement

_MAX_MODELS_ON_A_CPU = 4


@dataclass(frozen=True)
class ModelPlacer:
    """Gives the device lock, flags and environment for running a llama.cpp tool on one model."""

    llama: LlamaCpp
    artifact: GgufArtifact
    load: Workload
    other_bytes: int = 0
    """Memory for a projector and a draft model, which llama.cpp places itself."""
    is_placed: bool = True
    """Whether quantship chooses the placement. False if the profile's flags already set it."""

    @property
    def sizes(self) -> Placer:
        llama, layout = self.llama, read_artifact_layout(self.artifact)
        backend = llama.backend if llama.uses_gpu else "cpu"
        return Placer(llama.machine, backend, llama.settings.gpu_layers, layout, self.load, self.other_bytes)

    def device(self) -> AbstractContextManager[None]:
        if not self._uses_cuda:
            return lock_cores()
        choices = self.sizes.list_gpus_that_fit() if self.is_placed else []
        return lock_gpus([(unit,) for unit in sorted(choices, key=lambda unit: -free_gpu_bytes(unit))])

    def placement(self) -> Placement | None:
        """Place the model in the memory that is free now. None on a CPU, or if the profile sets the placement."""
        gpu_bytes = self.read_free_gpu_bytes()
        return self.sizes.place(gpu_bytes) if gpu_bytes else None

    def flags(self, placement: Placement | None) -> list[object]:
        return ["--threads", self.llama.working_threads, *list_offload_flags(placement, self.llama.settings.gpu_layers)]

    def env(self) -> dict[str, str]:
        return self._hide_unused_gpus() | self.sizes.make_paging_env()

    def _hide_unused_gpus(self) -> dict[str, str]:
        """Return environment variables that hide unused GPUs.

        llama.cpp sends large batches to any visible GPU, even if no layer is offloaded to it.
        """
        if self.llama.backend == "metal" and not self.llama.uses_gpu:
            return {"LLAMA_ARG_DEVICE": "none"}
        if (free := self.read_free_gpu_bytes()) and self.sizes.overflows_unified_memory(free):
            return gpu_environment(())  # only on the CPU alone is the file mapped, and not read into memory
        may_take_all = not self.is_placed and len(self._units) == len(self.llama.machine.gpus)
        return gpu_environment(self._units) if self.llama.backend == "cuda" and not may_take_all else {}

    def has_room(self) -> bool:
        return self.sizes.has_room()

    def lanes(self) -> int:
        """Count how many models of this size the machine can run at once."""
        if self.llama.uses_gpu:
            return max(1, len(self.sizes.list_gpus_that_fit())) if self._uses_cuda else 1
        by_cores = self.llama.machine.cores // (self.llama.settings.threads or 1)
        # The margin covers a batch's logits and the tool's own memory.
        by_memory = free_memory_bytes() // int(1.25 * self.sizes.place([]).host_bytes + 2**30)
        return max(1, min(by_cores, by_memory, _MAX_MODELS_ON_A_CPU))

    def read_free_gpu_bytes(self) -> list[int]:
        """Return the memory of the GPUs that the model is to be placed on, if any.

        An idle GPU counts with the same figure as in a plan, so that the split is the planned one.
        """
        if not (self.llama.uses_gpu and self.is_placed):
            return []
        idle = self.sizes.idle_bytes
        return [min(idle[unit], free_gpu_bytes(unit)) for unit in self._units] if self._uses_cuda else idle

    @property
    def _uses_cuda(self) -> bool:
        return self.llama.uses_gpu and self.llama.backend == "cuda"

    @property
    def _units(self) -> Units:
        return (held_gpus() or tuple(range(len(self.llama.machine.gpus)))) if self._uses_cuda else ()


class TextReader(ModelPlacer):
    """Places a model for a tool that reads `text` one chunk per batch, and needs the logits of every position."""

    def __init__(self, llama: LlamaCpp, artifact: GgufArtifact, text: Text) -> None:
        super().__init__(llama, artifact, Workload(text.chunk_tokens, batch_tokens=text.chunk_tokens, all_logits=True))
        self.text = text

    def run_tool(self, job: Job, tool: str, options: Command, progress_pattern: str) -> str:
        tokens, chunks = self.text.chunk_tokens, self.text.chunks
        flags = ["--ctx-size", tokens, "--batch-size", tokens, "--chunks", chunks, *self.flags(self.placement())]
        command = [self.llama.tool(tool), "--model", self.artifact.path, *options, *flags]
        return job.run(tool, command, env=self.env(), meter=Meter(progress_pattern, chunks))
