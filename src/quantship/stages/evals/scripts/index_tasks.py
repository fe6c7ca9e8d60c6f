"""Writes the names and files of lm-eval's own tasks, groups and tags."""

import json
import sys
from pathlib import Path

from lm_eval.tasks import TaskManager

if __name__ == "__main__":
    entries = TaskManager().task_index.items()
    index = {
        name: [each.kind.name, each.yaml_path and str(each.yaml_path), sorted(each.tags)] for name, each in entries
    }
    Path(sys.argv[1]).write_text(json.dumps(index))
