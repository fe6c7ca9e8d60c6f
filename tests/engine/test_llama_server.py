"""How a server's failures are told apart, with scripts in its place."""

import sys

import psutil
import pytest

from quantship.engine.llama_server import LlamaServer
from quantship.engine.server import Needs
from quantship.errors import BadArtifactError, ToolError
from quantship.process import Job
from quantship.progress import Activity
from quantship.recipe.model import LlamaCppSettings
from quantship.target.machine import this_machine
from quantship.toolchains.llama_cpp import LlamaCpp
from tests.support.files import as_artifact, write_small_gguf

DIES_ON_A_REQUEST = """
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers(); self.wfile.write(" ".join(sys.argv).encode())
    def do_POST(self):
        os.kill(os.getpid(), 9)
HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


@pytest.mark.parametrize(
    ("script", "timeout_s", "error", "message"),
    [
        ("sys.exit('error loading model: missing tensor')", 60, BadArtifactError, "missing tensor"),
        ("sys.exit('error loading model: unable to allocate CUDA0 buffer')", 60, ToolError, "ran out of memory"),
        ("sys.exit('invalid argument: --jinja')", 60, ToolError, "exit status 1"),
        ("time.sleep(600)", 0.3, ToolError, "not ready after"),
        (DIES_ON_A_REQUEST, 60, ToolError, "SIGKILL"),
    ],
    ids=["bad file", "no memory", "bad flag", "hang", "killed"],
)
def test_only_a_refused_file_is_the_files_fault(tmp_path, script, timeout_s, error, message):
    program = tmp_path / "llama-server"
    program.write_text(f"#!{sys.executable}\nimport os, sys, time\n{script}")
    program.chmod(0o755)
    llama = LlamaCpp(LlamaCppSettings(timeout_s=timeout_s), None, None, None, tmp_path, "cpu", this_machine())
    job, artifact = Job(tmp_path, tmp_path / "log", Activity("")), as_artifact(write_small_gguf(tmp_path / "a.gguf"))
    before = psutil.Process().children()
    with pytest.raises(error, match=message), LlamaServer(llama, artifact).running(job, Needs(512)) as client:
        client.post("/v1/completions", {})
    assert psutil.Process().children() == before
