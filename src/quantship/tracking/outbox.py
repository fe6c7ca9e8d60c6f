"""Every event goes to disk first, and from there to MLflow, in order. What cannot be sent waits for the next run."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from quantship import progress
from quantship.files import locked, sha256_json, write_atomically
from quantship.manifest.shipment import Shipment
from quantship.process import without_credentials
from quantship.tracking.events import Built, Crashed, Event, Shipped
from quantship.tracking.experiment import Experiment
from quantship.tracking.registry import record_shipment
from quantship.tracking.runs import record_crash, record_release
from quantship.tracking.uri import tracking_uri

DELAYS_S = (0.0, 1.0, 2.0)
_EVENT: TypeAdapter[Event] = TypeAdapter(Event)


def events_of(shipments: Iterable[Shipment]) -> list[Event]:
    return [
        Shipped(manifest=s.manifest, repo=s.repo, url=s.url, commit=s.commit, is_proposal=s.status == "proposed")
        for s in shipments
        if s.manifest and s.url and s.commit
    ]


def tell(home: Path, events: Sequence[Event]) -> str | None:
    """Gives the parent run of the release among the events, if MLflow has taken it."""
    outbox, run_ids, failure = home / "mlflow-outbox", dict[str | None, str](), None
    # Nor must two runs create the database's tables at once.
    with locked(home / "mlflow", "write to MLflow"), progress.activity("record in MLflow"):
        for event in events:
            text = event.model_dump_json()
            ending, last = f"-{sha256_json(text)[:16]}.json", max(outbox.glob("*.json"), default=None)
            if not (last and last.name.endswith(ending)):
                write_atomically(outbox / f"{time.time_ns():020d}{ending}", text)
        for delay in DELAYS_S:
            time.sleep(delay)
            if not (failure := _send_all(home, sorted(outbox.glob("*.json")), run_ids)):
                break
    if failure:
        progress.note(
            f"MLflow at {without_credentials(tracking_uri(home))} did not take the results. They wait in {outbox}, "
            f"and the next run sends them. {without_credentials(str(failure))[:300]}"
        )
    own = next((event.manifest.release for event in events if isinstance(event, Built)), None)
    return run_ids.get(own)


def _send_all(home: Path, paths: Sequence[Path], run_ids: dict[str | None, str]) -> Exception | None:
    """An event that MLflow refuses holds up the later ones of its model, and no others."""
    failures: dict[str, Exception] = {}
    try:
        experiment = Experiment(home)
    except Exception as error:  # MLflow lets its database's and its stores' own errors through
        return error
    for path in paths:
        try:
            event = _EVENT.validate_json(path.read_bytes())
        except ValidationError:
            progress.note(f"{path} cannot be read, and stays. If a later quantship wrote it, upgrade.")
            continue
        if event.subject in failures:
            continue
        try:
            if isinstance(event, Built):
                run_ids[event.manifest.release] = record_release(experiment, event)
            elif isinstance(event, Crashed):
                record_crash(experiment, event)
            else:
                record_shipment(experiment, event)
            path.unlink()
        except Exception as error:
            failures[event.subject] = error
    return next(iter(failures.values()), None)
