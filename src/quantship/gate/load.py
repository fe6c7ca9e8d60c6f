"""Starts the engine on a file, and notes which kernels it chose."""

import json

from quantship.engine.server import Server
from quantship.gate.behaviour.talk import needs_of
from quantship.process import Job
from quantship.recipe.gate import GateSettings
from quantship.store.store import Store


def check_load(store: Store, server: Server, settings: GateSettings) -> tuple[str, ...]:
    """Both engines run a forward pass before they report ready."""
    needs = needs_of(server, settings, pictures=True)

    def run(job: Job) -> None:
        with server.running(job, needs):
            (job.folder / "kernels.json").write_text(json.dumps(server.kernels()))

    output = store.run(server.step("load", {"method": 1}, needs), run)
    return tuple(json.loads(output.files["kernels.json"].path.read_text()))
