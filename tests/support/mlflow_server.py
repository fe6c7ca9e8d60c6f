"""A real `mlflow server` on a loopback port."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

from quantship.engine.launch import private_address
from quantship.process import stop_tree


@contextmanager
def mlflow_server(folder):
    address = private_address()
    store = ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db", "--artifacts-destination", f"{folder}/artifacts"]
    command = [sys.executable, "-m", "mlflow", "server", *store, "--port", str(address.port), "--workers", "1"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
    try:
        while server.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(f"{address.url}/health", trust_env=False)
                break
            time.sleep(0.2)
        assert server.poll() is None, (folder / "log").read_text()
        yield address.url
    finally:
        stop_tree(server)
