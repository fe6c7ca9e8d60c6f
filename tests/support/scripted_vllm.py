"""A fake `vllm` command, for tests that need a fault or a GPU's log. The SCRIPT variable sets its behaviour."""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

SCRIPT = json.loads(os.environ["SCRIPT"])
RECORD = Path(SCRIPT["record"])


def flag(name):
    return sys.argv[len(sys.argv) - sys.argv[::-1].index(name)]


class Handler(BaseHTTPRequestHandler):
    is_healthy = True

    def do_GET(self):
        self.reply(200 if Handler.is_healthy else 503, {"data": [{"id": flag("--served-model-name")}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if SCRIPT.get("on_request") == "die":
            os.kill(os.getpid(), 9)
        print(SCRIPT.get("last_words", ""), flush=True)
        if SCRIPT.get("on_request") == "hang":
            time.sleep(600)
        if SCRIPT.get("on_request") == "lose the engine":
            Handler.is_healthy = False
            return self.reply(500, {"error": "EngineDeadError"})
        if self.path in SCRIPT.get("answers", {}):
            return self.reply(200, SCRIPT["answers"][self.path])
        return self.reply(
            200, {"choices": [{"text": "Hello", "finish_reason": "stop"}], "usage": {"completion_tokens": 1}}
        )

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


worker = subprocess.Popen(["sleep", "600"])
with RECORD.open("a") as record:
    print(json.dumps({"pids": [os.getpid(), worker.pid], "argv": sys.argv[1:], "env": dict(os.environ)}), file=record)
# `starts` has further settings for the first start, the second, and so on.
SCRIPT |= [*SCRIPT.get("starts", [])[len(RECORD.read_text().splitlines()) - 1 :], {}][0]
print(SCRIPT.get("log", ""), flush=True)
if "exit" in SCRIPT:
    time.sleep(SCRIPT.get("after_s", 0))
    if "after_s" not in SCRIPT:
        worker.kill()
    os._exit(SCRIPT["exit"])
HTTPServer((flag("--host"), int(flag("--port"))), Handler).serve_forever()
