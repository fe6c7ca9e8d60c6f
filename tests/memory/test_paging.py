import pytest

from quantship.core.units import GIB
from quantship.memory.machines import machine_for
from quantship.memory.placer import Placer
from tests.memory.test_split import LOAD, layer, model


@pytest.mark.parametrize(
    ("gpus", "backend", "gib", "is_repacked"),
    [
        ("h100", "cpu", 60, True),
        ("h100", "cpu", 110, False),
        ("h100", "cuda", 110, True),
        ("h100", "cuda", 190, False),
        ("dgx-spark", "cuda", 110, True),
        ("dgx-spark", "cuda", 140, False),
    ],
)
def test_weights_that_nearly_fill_the_main_memory_are_not_repacked(gpus, backend, gib, is_repacked):
    machine = machine_for(gpus).model_copy(update={"memory_bytes": 128 * GIB})
    placer = Placer(machine, backend, None, model(*[layer(1024)] * gib), LOAD)
    assert placer.make_paging_env() == ({} if is_repacked else {"LLAMA_ARG_REPACK": "0"})
