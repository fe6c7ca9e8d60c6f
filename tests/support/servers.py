"""Real servers of MLflow and Prefect, on loopback ports."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

from quantship.engine.launch import private_address
from quantship.process import stop_tree


def mlflow_server(folder):
    store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", f"{folder}/artifacts"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    return _server(folder, ["mlflow", "server", *store, "--workers", "1"], env, "")


def prefect_server(folder):
    env = {"PREFECT_HOME": str(folder), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
    return _server(folder, ["prefect", "server", "start", "--no-services", "--no-ui"], env, "/api")


@contextmanager
def _server(folder, arguments, env, route):
    address = private_address()
    command = [sys.executable, "-m", *arguments, "--host", address.host, "--port", str(address.port)]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | env, cwd=folder, stdout=log, stderr=log)
    try:
        while server.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(f"{address.url}{route}/health", trust_env=False)
                break
            time.sleep(0.2)
        assert server.poll() is None, (folder / "log").read_text()
        yield address.url + route
    finally:
        stop_tree(server)
