"""Frees a worker's steps for the checkpoints that `keep` no longer covers. A worker has no release to go by."""

from pathlib import Path

from quantship.cleanup.collect import collect
from quantship.manifest.local import add_to_local, read_local
from quantship.manifest.names import LOCAL_NAME
from quantship.source.checkpoint import Checkpoint
from quantship.store.pins import delete
from quantship.store.store import Store


def keep_the_latest_checkpoints(store: Store, checkpoint: Checkpoint, count: int) -> None:
    own = store.home / "checkpoints" / checkpoint.name / checkpoint.digest[:16]
    add_to_local(store.home, own, (step.key for step in store.steps()), ())
    (own / LOCAL_NAME).touch()
    records = sorted(own.parent.glob(f"*/{LOCAL_NAME}"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    kept, old = _steps_in(records[:count]), records[count:]
    collect(store.home, model=checkpoint.name, spent=_steps_in(old) - kept)
    for record in old:
        if not any((store.home / "store" / step).exists() for step in _steps_in([record]) - kept):
            delete(record.parent)


def _steps_in(records: list[Path]) -> set[str]:
    return {step for record in records if (local := read_local(record.parent)) for step in local.steps}
