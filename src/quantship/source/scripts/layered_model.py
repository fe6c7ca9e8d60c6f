"""Runs a model in float32 with the matrices of one layer in memory at a time, on a GPU if that has room.

Each chunk of text goes through the model's own `forward` in a thread, which waits at each layer until that is loaded.
So a layer is read once for all chunks, and whatever a family passes between its layers needs no code here. The threads
take turns, and never run at once.
"""

import functools
import json
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

from quantship.source.scripts import divergence, source_model
from quantship.source.scripts.allocator import allocating_weights
from quantship.source.scripts.divergence import Array, Columns
from quantship.source.scripts.layer_reader import CheckpointReader, MemoryReader
from quantship.source.scripts.source_model import Request

T = TypeVar("T")
CHUNKS_PER_PASS = 64
"""Each waiting chunk holds a thread and its hidden states, so a longer text takes several passes."""


class _CancelledError(BaseException):
    """Ends a job's forward pass after another job has failed."""


class _Job(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.work, self.threads = work, torch.get_num_threads()
        self.result: Any = None
        self.error: BaseException | None = None
        self.waits_for: Any = None
        self.is_cancelled = self.is_done = False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)

    def run(self) -> None:
        try:
            torch.set_num_threads(self.threads)
            with torch.no_grad():
                self.result = self.work()
        except BaseException as error:
            self.error = error
        self.is_done = True
        self._paused.release()

    def advance(self) -> None:
        """Let the job run until it needs a layer that is not loaded, or ends."""
        if self.ident is None:
            self.start()
        else:
            self._go.release()
        self._paused.acquire()

    def wait_for(self, layer: Any) -> None:
        self.waits_for = layer
        self._paused.release()
        self._go.acquire()
        if self.is_cancelled:
            raise _CancelledError


class LayeredModel:
    """A transformers model whose layers' matrices are empty except while their layer is loaded.

    The parameters stay the same objects throughout. Embeddings, the output head and all vectors are always loaded.
    """

    def __init__(self, model: Any, reader: CheckpointReader | MemoryReader, memory_bytes: int) -> None:
        self.model, self._reader = model, reader
        self._matrices = reader.detach_matrices()
        self.layers = [layer for layer, matrices in self._matrices.items() if matrices]
        self.reads = 0
        """How many times a layer has been read."""
        self._loaded: Any = None
        self._edit: Callable[[list[Any]], None] = lambda _: None
        self.device = self._choose_device(memory_bytes)
        # One for all: small allocations that stay would split the freed blocks, which could then not be reused.
        self._nothing = torch.empty(0, device=self.device)
        with allocating_weights():
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = self._widen(tensor.data)
        for layer in self.layers:
            layer.forward = self._loading_first(layer, layer.forward)

    def edit_weights(self, edit: Callable[[list[Any]], None]) -> None:
        """Call `edit` now with the matrices outside the layers, and from now on with each layer's as it is loaded.

        This replaces the previous `edit`. Changes to a layer last only until it is unloaded.
        """
        self._unload()
        self._edit = edit
        edit([weight for weight in self.model.parameters() if weight.dim() > 1 and weight.numel()])

    def load(self, layer: Any) -> None:
        if layer is self._loaded:
            return
        # Filling the last layer's buffers is several times faster than touching new memory.
        spare = [weight.data for weight in self._matrices.get(self._loaded, ())]
        self._unload()
        self._loaded, self.reads = layer, self.reads + 1
        with allocating_weights():
            values = self._reader.read(layer)
            if [each.shape for each in spare] != [each.shape for each in values]:
                spare.clear()
            for weight in reversed(self._matrices[layer]):
                weight.data = spare.pop().copy_(values.pop().to(self.device)) if spare else self._widen(values.pop())
        self._edit(self._matrices[layer])

    def map(self, work: Callable[[Any], T], chunks: Iterable[Any]) -> list[T]:
        """Call `work`, which runs the model, on each chunk. The calls end in their order."""
        jobs = [_Job(functools.partial(work, chunk)) for chunk in chunks]
        for start in range(0, len(jobs), CHUNKS_PER_PASS):
            self._run_together(jobs[start : start + CHUNKS_PER_PASS])
        return [job.result for job in jobs]

    def compute_logits(self, tokens: Sequence[int] | Array, first: int, vocab_size: int) -> Array:
        """Return the logits from the position `first` on, except the last one's, which has no next token."""
        ids = torch.as_tensor(np.array([tokens]), dtype=torch.long, device=self.device)
        logits: Array = self.model(input_ids=ids, use_cache=False).logits[0, first:-1, :vocab_size].cpu().numpy()
        # A converter may pad the vocabulary.
        if missing := vocab_size - logits.shape[1]:
            logits = np.pad(logits, ((0, 0), (0, missing)), constant_values=-np.inf)
        return logits

    def compute_reference(
        self, chunks: list[list[int]], first: int, vocab_size: int, observe: Callable[[Array], None] | None = None
    ) -> Columns:
        """Return the contents of a reference.npz. `observe` gets each chunk's logits, in order."""
        rng = np.random.default_rng(0)

        def compress(tokens: list[int]) -> Columns:
            logits = self.compute_logits(tokens, first, vocab_size)
            columns = divergence.compress(logits, np.array(tokens[first + 1 :]), rng, torch.get_num_threads())
            if observe:
                observe(logits)
            return columns

        rows = divergence.join(self.map(compress, chunks))
        return {"chunks": np.array(chunks, np.int32), "vocab_size": np.array(vocab_size), **rows}

    def compare(self, reference: Columns, number: int) -> Columns:
        """Score one of the reference's chunks."""
        chunks = reference["chunks"]
        first = chunks.shape[1] - 1 - len(reference["tokens"]) // len(chunks)
        logits = self.compute_logits(chunks[number], first, int(reference["vocab_size"]))
        return divergence.compare(logits, reference, number, torch.get_num_threads())

    def measure_kld(self, reference: Columns) -> float:
        """Return the mean KL divergence from a reference.npz. NaN or infinite logits give infinity."""
        try:
            parts = self.map(functools.partial(self.compare, reference), range(len(reference["chunks"])))
        except divergence.NotFiniteError:
            return math.inf
        return max(0.0, float(divergence.join(parts)["kld"].mean()))

    def _run_together(self, jobs: list[_Job]) -> None:
        self._unload()
        try:
            while waiting := [job for job in jobs if not job.is_done]:
                if waiting[-1].waits_for is not None:
                    self.load(waiting[0].waits_for)
                    print(f"[{self.layers.index(self._loaded)}/{len(self.layers)}]")
                for job in waiting:
                    if job.waits_for in (None, self._loaded):
                        job.advance()
                    if job.error:
                        raise job.error
        finally:
            for job in jobs:
                job.is_cancelled = True
                if job.ident is not None and not job.is_done:
                    job.advance()

    def _loading_first(self, layer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def load_and_run(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(job := threading.current_thread(), _Job):
                self.load(layer)
            elif layer is not self._loaded:
                job.wait_for(layer)
            return forward(*args, **kwargs)

        return load_and_run

    def _unload(self) -> None:
        for weight in self._matrices.get(self._loaded, ()):
            weight.data = self._nothing
        self._loaded = None

    def _choose_device(self, memory_bytes: int) -> Any:
        weights = sum(weight.numel() for weight in self.model.parameters())
        weights += max(map(self._reader.count_weights, self.layers), default=0)
        return source_model.device() if source_model.has_gpu_room(4 * weights, memory_bytes) else torch.device("cpu")

    def _widen(self, values: Any) -> Any:
        moved = values.to(self.device)
        return moved.float() if moved.is_floating_point() else moved


def open_layered(
    checkpoint: Path, request: Request, load: Callable[[Path, Request, Any], Any] = source_model.load
) -> LayeredModel:
    """Open a checkpoint, and read only what lies outside its layers. `load` calls `from_pretrained` with a dtype."""
    transformers.utils.logging.disable_progress_bar()
    is_plain = "quantization_config" not in json.loads((checkpoint / "config.json").read_bytes())
    if is_plain and any(checkpoint.glob("*.safetensors")):
        reader = CheckpointReader()
        try:
            with reader.leaving_out_layers():
                model = load(checkpoint, request, torch.float32)
            return LayeredModel(model, reader, request["memory"])
        except (AttributeError, ImportError, TypeError) as error:
            # A recipe may pin an older transformers, which has another loader.
            print(f"The model is loaded whole, since reading it by layer failed: {error!r}")
    if request["weight_bytes"] > request["memory"]:
        raise MemoryError(
            "This transformers cannot read the checkpoint by layer, and the model does not fit in memory."
        )
    return from_whole(load(checkpoint, request, source_model.choose_dtype(checkpoint, request)), request)


def from_whole(model: Any, request: Request) -> LayeredModel:
    return LayeredModel(model, MemoryReader(model), request["memory"])
