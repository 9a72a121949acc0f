import errno
import http.server
import io
import json
import os
import subprocess
import sys
import threading

import huggingface_hub
import pytest

from decodax.pretrained import hub

COMMIT = "a" * 40
CONFIG = json.dumps({"model_type": "gpt2"}).encode()
# By the model's name: the status and the hub's error code.
REFUSALS = {
    "gated": (403, "GatedRepo"),
    "missing": (404, "RepoNotFound"),
    "unrevised": (404, "RevisionNotFound"),
    "forbidden": (403, ""),
    "broken": (501, ""),
}


class Hub(http.server.BaseHTTPRequestHandler):
    """Refuses the models of REFUSALS, cuts every other's download short, and as a proxy refuses to connect."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_CONNECT(self):
        self.answer(403)

    def do_GET(self):
        name = self.path.partition("owner/")[2].split("/")[0].split("?")[0]
        is_file = "/resolve/" in self.path
        # A gated model lists its files to anyone.
        if name in REFUSALS and (is_file or name != "gated"):
            status, code = REFUSALS[name]
            self.answer(status, X_Error_Code=code)
        elif is_file:
            self.answer(200, length=len(CONFIG), ETag='"b"', X_Repo_Commit=COMMIT)
        elif "/tree/" in self.path:
            entry = {"type": "file", "path": "config.json", "size": len(CONFIG), "oid": "b"}
            self.answer(200, json.dumps([entry]).encode())
        else:
            listing = {"id": f"owner/{name}", "sha": COMMIT, "siblings": [{"rfilename": "config.json"}]}
            self.answer(200, json.dumps(listing).encode())

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def address():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def environment(address, tmp_path):
    """That of a process whose hub is the server above, and which has no proxy, login or earlier download."""
    kept = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
    kept = {name: value for name, value in kept.items() if not name.startswith(("HF_", "HUGGING"))}
    return kept | {"HF_ENDPOINT": f"http://{address}", "HF_HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}


def complaints(environment, *names):
    """The command line's standard error for each model. The client's waits between its retries are skipped."""
    code = f"""
import sys, time
from decodax.runtime.cli.main import main
time.sleep = lambda _: None
for name in {names}:
    sys.argv = ["decodax", "generate", "owner/" + name, "a"]
    try:
        main()
    except SystemExit as exit:
        assert exit.code == 2
"""
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()


def test_each_refusal_and_a_cut_download_give_one_line_with_a_way_out(environment):
    expected = {
        "gated": "it is gated; ask for access",
        "missing": "no such model, or it is private; check the name",
        "unrevised": "name one of its branches",
        "forbidden": "access was refused (403); check that your token",
        "broken": "the error 501; try again later",
        "cut": "check your connection and try again",
    }
    for line, (name, message) in zip(complaints(environment, *expected), expected.items(), strict=True):
        assert f"'owner/{name}'" in line and message in line


def test_a_refusing_proxy_is_named(environment, address):
    [line] = complaints(environment | {"HF_ENDPOINT": f"https://{address}", "HTTPS_PROXY": f"http://{address}"}, "a")
    assert "your proxy refused the connection (403" in line and "check HTTPS_PROXY" in line


def test_offline_mode_is_named(environment):
    [line] = complaints(environment | {"HF_HUB_OFFLINE": "1"}, "a")
    assert "HF_HUB_OFFLINE is set; unset it" in line


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left"), "No space left.*HF_HOME"),
        (PermissionError(errno.EACCES, "Permission denied"), "Permission denied.*HF_HOME"),
        (RuntimeError("CAS service error\nat line 2"), r"broke off \(CAS service error\); check"),
    ],
)
def test_trouble_with_the_cache_or_the_downloader_is_named(monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(OSError, match=message) as caught:
        hub.download("owner/model", None, ["config.json"])
    assert caught.value.errno == getattr(error, "errno", None)


def test_a_download_of_nothing_draws_no_bar_on_a_terminal():
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with hub._Bar(file=terminal, total=0) as bar:
        bar.set_description("Download complete")
    assert not terminal.getvalue()
