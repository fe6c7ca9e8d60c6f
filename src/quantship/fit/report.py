"""What `quantship fit --json` prints. docs/fit.md explains the keys."""

from dataclasses import asdict
from typing import Literal

from quantship.fit.demand import Share
from quantship.frozen import Frozen
from quantship.profile.profile import EngineName


class DeviceUse(Frozen):
    name: str
    layers: int
    bytes: int
    room_bytes: int | None
    """Its memory, less the reserve. None for a host whose memory is not known."""
    first_layer: int
    has_output: bool
    weights_bytes: int
    kv_cache_bytes: int
    state_bytes: int
    compute_bytes: int

    @classmethod
    def of(cls, name: str, share: Share, room_bytes: int | None) -> "DeviceUse":
        return cls(name=name, bytes=share.bytes, room_bytes=room_bytes, **asdict(share))


class LayerUse(Frozen):
    device: int | None
    """The first GPU that holds it. None is the host."""
    weights_bytes: int
    kv_cache_bytes: int
    state_bytes: int
    compute_bytes: int


class Report(Frozen):
    schema_version: Literal[1] = 1
    fits: bool
    model: str
    variant: str
    engine: EngineName
    architecture: str
    parameters: int
    context_tokens: int
    slots: int
    weights_bytes: int
    kv_cache_bytes: int
    state_bytes: int
    largest_context: int
    devices: tuple[DeviceUse, ...]
    host: DeviceUse | None
    offloaded_share: float
    args: tuple[str, ...]
    tensor_parallel_sizes: tuple[int, ...]
    tensor_parallel_sizes_that_fit: tuple[int, ...] | None
    """None for a GGUF, which vLLM is not given."""
    layers: tuple[LayerUse, ...]
