import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import psutil
import pytest
from typer.testing import CliRunner

from quantship.cli import plan
from quantship.cli.main import app
from tests.support.files import checkpoint_files
from tests.support.releases import QUICK, SMOLLM, Session


def invoke(*arguments):
    return CliRunner().invoke(app, arguments)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "quantship", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "release" in done.stdout
    assert "typer" in imported
    assert not imported & {"prefect", "mlflow", "huggingface_hub", "pydantic", "numpy"}


@pytest.mark.parametrize(
    ("arguments", "cause", "next_step"),
    [
        (["org/absent"], "has no model org/absent", "Check the name"),
        (["org/model", "--quant", "Q4_KM"], "no quantization type Q4_KM", "Did you mean Q4_K_M?"),
        (["org/model", "--recipe", "typo.yaml"], "unknown key varients", "Did you mean variants?"),
        (["org/model", "--recipe", "defualt"], "no recipe defualt", "Did you mean default?"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_the_next_step(hub, tmp_path, monkeypatch, arguments, cause, next_step):
    hub.push("org/model", checkpoint_files())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("varients: Q4_0")
    result = invoke("release", *arguments, "--json")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert next_step in result.stderr
    assert len(result.stderr.splitlines()) <= 3
    assert json.loads(result.stdout)["verdict"] == "fail"


@pytest.mark.parametrize("name", ["serve", "fit"])
def test_an_unknown_engine_exits_2_and_lists_the_engines(name):
    result = invoke(name, "model.gguf", "--engine", "vlm")
    assert result.exit_code == 2
    assert "Did you mean vllm?" in result.stderr
    assert "llama.cpp" in result.stderr


def test_our_own_bug_exits_3_and_keeps_the_traceback_in_a_log(monkeypatch):
    monkeypatch.setattr(plan, "read_request", lambda *_, **__: 1 / 0)
    result = invoke("plan", "org/model")
    assert result.exit_code == 3
    assert "Traceback" not in result.stderr
    with open(result.stderr.split("The traceback is in ")[1].strip()) as log:  # noqa: PTH123
        assert "ZeroDivisionError" in log.read()


def test_plan_prints_a_table(hub):
    hub.push("org/model", checkpoint_files())
    result = invoke("plan", "org/model", "--estimate")
    assert result.exit_code == 0
    assert "156,672 parameters" in result.stdout
    assert "Q3_K_M" in result.stdout


def test_doctor_reports_a_missing_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("QUANTSHIP_TOOLCHAINS", str(tmp_path))
    assert invoke("doctor").exit_code == 0
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = invoke("doctor", "--json")
    assert result.exit_code == 2
    assert [check["name"] for check in json.loads(result.stdout)["checks"] if check["status"] == "problem"] == [
        "compiler"
    ]


def test_ui_refuses_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = invoke("ui", "--port", str(server.getsockname()[1]), "--no-browser")
    assert result.exit_code == 2
    assert "--port" in result.stderr


@pytest.mark.real
@pytest.mark.long
def test_an_mlflow_server_that_is_down_loses_nothing(default_release, session):
    env = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    # A proxy must not come between us and the embedded Prefect server.
    env |= {"http_proxy": f"http://127.0.0.1:{free_port()}"}
    result = Session(session.home).release(SMOLLM, recipe=QUICK, env=env)
    assert (result.status, result.folder, result.document["mlflow_run_id"]) == (0, default_release.folder, None)
    assert len(list((session.home / "mlflow-outbox").iterdir())) == 1


@pytest.mark.real
def test_a_prefect_server_that_is_down_is_named(session):
    result = session.release(SMOLLM, env={"PREFECT_API_URL": f"http://127.0.0.1:{free_port()}/api"})
    assert result.status == 3
    assert "unset PREFECT_API_URL" in result.stderr


@pytest.mark.real
def test_ctrl_c_stops_every_process_and_marks_the_run_as_crashed(default_release, session):
    command = [sys.executable, "-m", "quantship", "release", SMOLLM, "--quant", "Q4_1", "--verbose"]
    command += ["--recipe", session.recipe_file(QUICK)]
    env = os.environ | {"QUANTSHIP_HOME": str(session.home)}
    # A shell starts its background jobs with SIGINT ignored.
    hearing = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, env=env, stderr=subprocess.PIPE, text=True, process_group=0, preexec_fn=hearing
    ) as run:
        next(line for line in run.stderr if "start answers Q4_1" in line)
        while not any(child.name() == "llama-server" for child in psutil.Process(run.pid).children()):
            time.sleep(0.05)
        children = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        said = run.stderr.read()
    assert run.returncode == 130
    assert said.endswith("Finished steps are kept; run the same command again to resume.\n")
    assert "Traceback" not in said
    assert not any(child.is_running() for child in children)
    with closing(sqlite3.connect(session.home / "prefect" / "prefect.db")) as database:
        assert database.execute("select state_type from flow_run order by created desc").fetchone() == ("CRASHED",)
