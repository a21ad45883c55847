"""A loopback server with the Hub endpoints that the real clients use."""

import hashlib
import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
REVISIONS = ("main", "v1", COMMIT)


class MockHub(ThreadingHTTPServer):
    """Serves one dataset or model.

    Attributes:
        failure_count: The number of data file requests that will still be answered with `failure_status`.
        should_stall: Whether a data file's download stalls halfway. `has_stalled` is set when one has.
    """

    def __init__(self, name, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.files = name, files
        self.is_gated = self.should_stall = False
        self.failure_count, self.failure_status, self.downloads = 0, 429, 0
        self.has_stalled, self.closing = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def get_environment(self, home):
        """Return variables that also make the mock the proxy, so that no request reaches another host."""
        address = f"http://127.0.0.1:{self.server_port}"
        variables = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
        variables = {name: value for name, value in variables.items() if not name.startswith("HF_")}
        proxies = {"http_proxy": address, "https_proxy": address, "no_proxy": ""}
        hub = {"HF_ENDPOINT": address, "HF_HOME": f"{home}/hf", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        return variables | proxies | hub | {"HF_HUB_DISABLE_TELEMETRY": "1", "CLIPMINI_CACHE": f"{home}/cache"}

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        api, download = f"/api/datasets/{hub.name}", f"/datasets/{hub.name}/resolve/"
        if "config.json" in hub.files:
            api, download = f"/api/models/{hub.name}", f"/{hub.name}/resolve/"
        if path.startswith(download):
            self.send_file(*path.removeprefix(download).split("/", 1))
        elif path.startswith(f"{api}/tree/"):
            self.send_listing("/".join(path.removeprefix(f"{api}/tree/").split("/")[1:]))
        elif path.startswith(f"{api}/revision/") and path.rpartition("/")[2] not in REVISIONS:
            self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif path == api or path.startswith(f"{api}/revision/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.send(200, json.dumps({"id": hub.name, "sha": COMMIT, "siblings": siblings}).encode())
        else:
            self.send(404, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        body = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send(200, json.dumps([self.describe_entry(name) for name in self.server.files if name in body]).encode())

    def describe_entry(self, name):
        content = self.server.files.get(name, b"")
        kind = "file" if name in self.server.files else "directory"
        return {"type": kind, "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}

    def send_listing(self, directory):
        files = [name for name in self.server.files if name.startswith(directory)]
        if "recursive=true" not in self.path.lower() and not directory:
            files = sorted({name.split("/")[0] for name in files})
        self.send(200 if files else 404, json.dumps(list(map(self.describe_entry, files))).encode())

    def send_file(self, revision, name):
        hub = self.server
        if hub.is_gated:
            return self.send(401, headers={"X-Error-Code": "GatedRepo"})
        if revision not in REVISIONS:
            return self.send(404, headers={"X-Error-Code": "RevisionNotFound"})
        if name not in hub.files:
            return self.send(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        is_data = name.endswith((".parquet", ".bin")) and self.command == "GET"
        if is_data and hub.failure_count:
            hub.failure_count -= 1
            return self.send(hub.failure_status, headers={"Retry-After": "1"})
        hub.downloads += is_data
        content, status = hub.files[name], 200
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{self.describe_entry(name)["oid"]}"'}
        if byte_range := self.headers["Range"]:
            first, last = byte_range.removeprefix("bytes=").split("-")
            part = content[int(first) : int(last or len(content)) + 1]
            headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
            content, status = part, 206
        self.send(status, content, headers, should_stall=is_data and hub.should_stall and not byte_range)

    def send(self, status, content=b"", headers=None, should_stall=False):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with suppress(OSError):
                self.wfile.write(content[: len(content) // 2] if should_stall else content)
        if should_stall:
            self.server.has_stalled.set()
            self.server.closing.wait(60)

    def log_message(self, *_):
        pass
