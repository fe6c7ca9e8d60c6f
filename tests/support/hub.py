"""A loopback stand-in for the Hub's read routes. The client in the tests is the real one."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.heads = {}
        self.downloads = []
        self.corrupt = Counter()  # how many more times to send a file with wrong bytes
        self.gated = set()
        self.status = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, repo, files):
        commit = hashlib.sha1(repr((repo, files)).encode()).hexdigest()
        self.commits[commit], self.heads[repo] = files, commit
        return commit


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data)}
    entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    if name.endswith((".safetensors", ".bin", ".parquet")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.+))?)?", path)
        if hub.status:
            return self.reply(hub.status)
        if not match or match[1] not in hub.heads:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, route, revision, name = match.groups()
        commit = hub.heads[repo] if revision in (None, "main") else revision
        if commit not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if route == "tree":
            return self.reply(200, json.dumps([_entry(*item) for item in files.items()]).encode())
        if route != "resolve":
            return self.reply(200, json.dumps({"id": repo, "sha": commit}).encode())
        if repo in hub.gated:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        return self.send_file(name, files[name], commit)

    do_HEAD = do_GET

    def send_file(self, name, data, commit):
        entry = _entry(name, data)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, data[int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "GET":
            self.server.downloads.append(name)
            if self.server.corrupt[name] > 0:
                self.server.corrupt[name] -= 1
                data = data[::-1]
        return self.reply(200, data, headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
