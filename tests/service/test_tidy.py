import os

from quantship.service.tidy import keep_the_latest_checkpoints
from quantship.source.checkpoint import Checkpoint
from quantship.source.source import Source
from quantship.store.store import Store
from tests.support.stored import put


def test_a_worker_keeps_the_steps_of_the_latest_checkpoints_and_those_that_they_share(tmp_path):
    own, other = [], put(Store(tmp_path), "quantize", "other", "Q4_0")
    for number in range(3):
        store = Store(tmp_path)
        shared = put(store, "corpus", "m", "")
        own.append(put(store, "quantize", "m", "Q4_0", n=number))
        for record in tmp_path.glob("checkpoints/m/*/*.json"):
            os.utime(record, (0, record.stat().st_mtime - 10))
        keep_the_latest_checkpoints(
            store, Checkpoint(Source("m", tmp_path, {}, (), {}), tmp_path, {"w": str(number)}), 2
        )
        store.pins.close()
    assert [folder.exists() for folder in (*own, shared, other)] == [False, True, True, True, True]
    assert len(list(tmp_path.glob("checkpoints/m/*"))) == 2
