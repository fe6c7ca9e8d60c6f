import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from tests.conftest import use_fake_hub


@pytest.fixture
def data_hub(monkeypatch, tmp_path):
    """Yields a function that puts a data set on a stand-in for the Hub, in the layout of the real ones."""

    def push(repo, config, **splits):
        files = {}
        for split, rows in splits.items():
            pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
            files[f"{config}/{split}-00000-of-00001.parquet"] = buffer.getvalue()
        data_files = [{"split": split, "path": path} for split, path in zip(splits, files, strict=True)]
        card = yaml.safe_dump({"configs": [{"config_name": config, "data_files": data_files}]})
        hub.push(repo, files | {"README.md": f"---\n{card}---\n".encode()})

    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    with use_fake_hub(monkeypatch) as hub:
        yield push
