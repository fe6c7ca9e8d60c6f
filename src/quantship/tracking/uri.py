"""Where MLflow keeps its runs."""

import os
from pathlib import Path

EXPERIMENT = "quantship"


def tracking_uri(home: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home / 'mlflow.db'}"
