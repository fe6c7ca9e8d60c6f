"""Sets Prefect up for a run from the command line: the embedded server, unless PREFECT_API_URL names one."""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantship import progress
from quantship.errors import ServiceError
from quantship.files import locked
from quantship.process import LOOPBACK, without_credentials

_EMBEDDED_DEFAULTS = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
    # These two write to our terminal, whatever the handlers.
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
    "PREFECT_INTERNAL_LOGGING_LEVEL": "CRITICAL",
}


def start_prefect(home: Path) -> None:
    """Prefect reads its settings on import, so it must not have been imported yet."""
    url = os.environ.get("PREFECT_API_URL")
    os.environ |= {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false"}
    if not url:
        os.environ |= _EMBEDDED_DEFAULTS | dict(os.environ) | {"PREFECT_HOME": str(home / "prefect")}
        bypassed = ",".join(filter(None, (os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK)))
        if "*" not in bypassed.split(","):
            os.environ |= {"no_proxy": bypassed, "NO_PROXY": bypassed}
    with progress.activity("connect to Prefect" if url else "start Prefect"):
        from prefect.client.orchestration import get_client

        _log_to_file(home / "logs" / "prefect.log")
        try:
            # Two servers must not create the database's tables at once.
            with (
                locked(home / "prefect", "start Prefect"),
                _children_deaf_to_ctrl_c(),
                get_client(sync_client=True) as client,
            ):
                failure = client.api_healthcheck()
        except RuntimeError as error:
            failure = error
        if failure:
            raise _unreachable(url, home, failure) from failure


@contextmanager
def _children_deaf_to_ctrl_c() -> Iterator[None]:
    """The server must outlive an interrupted run, or Prefect spends minutes trying to tell it so."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _log_to_file(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(filename=path, format="%(asctime)s %(levelname)s %(name)s: %(message)s", force=True)
    logging.captureWarnings(True)


def _unreachable(url: str | None, home: Path, failure: Exception) -> ServiceError:
    if url:
        cause = f"The Prefect server at {without_credentials(url)} does not answer."
        return ServiceError(cause, "Start it, or unset PREFECT_API_URL to use the embedded one.", str(failure))
    next_step = f"Run again. If it fails again, move {home / 'prefect'} away: it holds only the history of runs."
    return ServiceError("The embedded Prefect server did not start.", next_step, str(failure))
