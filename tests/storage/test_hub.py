"""Hub ids, against a loopback server that speaks as much of the Hub's protocol as its client needs."""

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

import ckptfix
from tests.support import EXAMPLE, NEMOTRON, assert_same_model, files_of, run_cli, run_json

PASSWORD = "not-for-the-log"
COMMITS = {"main": "a" * 40, "v2": "b" * 40}
EXTRAS = {"original/model.safetensors": b"not for vLLM", "pytorch_model.bin": b"a pickle"}
FILES = {"a" * 40: files_of(EXAMPLE) | EXTRAS, "b" * 40: files_of(NEMOTRON)}
REFUSALS = {
    "unpaid": (402, "The organization is over its storage quota."),
    "disabled": (403, "Access to this resource is disabled."),
}
ROUTE = re.compile(r"(?:/api/models)?/acme/(\w+)(?:/(revision|resolve|tree)/([^/]+)(?:/(.+))?)?")


class Hub(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        match = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        repository, action, revision, file = match.groups() if match else (None,) * 4
        commit = COMMITS.get(revision or "main", revision)
        if repository == "gated" and action == "resolve" and self.headers["Authorization"] != "Bearer hf_secret":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if repository in REFUSALS:
            return self.reply(REFUSALS[repository][0], headers={"X-Error-Message": REFUSALS[repository][1]})
        if repository not in ("model", "gated") or commit not in FILES:
            return self.reply(
                404, headers={"X-Error-Code": "RevisionNotFound" if repository == "model" else "RepoNotFound"}
            )
        if action == "resolve":
            return self.serve_file(commit, file)
        files = FILES[commit].items()
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files
        ]
        listing = {
            "id": f"acme/{repository}",
            "sha": commit,
            "siblings": [{"rfilename": n, "size": len(d)} for n, d in files],
        }
        return self.reply(200, json.dumps(tree if action == "tree" else listing).encode())

    do_HEAD = do_GET

    def serve_file(self, commit, file):
        data, span = FILES[commit][file], re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and self.server.troubles:
            return self.server.troubles.pop()(self, data)
        body = data[int(span[1]) : int(span[2]) + 1] if span else data
        self.server.sent[file] = self.server.sent.get(file, 0) + len(body) * (self.command == "GET")
        self.reply(206 if span else 200, body, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": commit})


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent, server.troubles = {}, []
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_is_judged_from_its_headers(hub, out):
    assert run_json("inspect", "acme/model", env=hub.env)[1]["dialect"] == "modelopt"
    code, report = run_json("verify", "acme/model", "--quick", env=hub.env)
    assert (code, report["findings"][0]["code"]) == (1, "keys-skipped")
    code, plan = run_json("convert", "acme/model", out, "--dry-run", env=hub.env)
    assert (code, plan["target"]) == (0, "nvfp4") and plan["output_bytes"] > 1e6 and plan["not_checked"]
    assert 0 < hub.sent["model.safetensors"] < 50_000


@pytest.mark.processes
def test_download_cache_and_offline_mode(hub, out, tmp_path):
    assert run_json("convert", "acme/model", out, env=hub.env)[0] == 0
    assert_same_model(out, EXAMPLE)
    assert json.loads((out / "ckptfix.json").read_text())["source"] == {"name": "acme/model", "stamp": "a" * 40}
    assert not EXTRAS.keys() & hub.sent.keys()
    hub.sent.clear()
    assert run_json("convert", "acme/model", out, env={**hub.env, "HF_HUB_CACHE": str(tmp_path / "empty")})[1][
        "current"
    ]
    code, offline = run_json(
        "verify", out, "--reference", "acme/model", "--no-forward", env={**hub.env, "HF_HUB_OFFLINE": "1"}
    )
    assert (code, hub.sent, snapshot_notes(offline)) == (0, {}, ["info"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = {**hub.env, "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        assert snapshot_notes(run_json("inspect", "acme/model", env=env)[1]) == ["warning"]


def snapshot_notes(report):
    return [item["severity"] for item in report["findings"] if item["code"] == "hub-snapshot-used"]


def inspect_after(preparation, hub):
    script = f"import time, ckptfix.cli, ckptfix.storage.hub as hub; {preparation}; ckptfix.cli.main()"
    command = [sys.executable, "-c", script, "inspect", "acme/model", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | hub.env, timeout=120)
    assert PASSWORD not in done.stdout + done.stderr
    return done.returncode, json.loads(done.stdout)


NO_WAITS = "time.sleep = lambda seconds: None"


@pytest.mark.processes
def test_a_busy_hub_is_asked_again(hub):
    hub.troubles += [lambda handler, data: handler.reply(429), lambda handler, data: handler.reply(503)]
    hub.env["HF_ENDPOINT"] = hub.env["HF_ENDPOINT"].replace("//", f"//user:{PASSWORD}@")
    assert inspect_after(NO_WAITS, hub)[0] == 0 and not hub.troubles


@pytest.mark.processes
def test_a_hub_that_stays_busy_is_not_blamed_on_the_token(hub):
    hub.troubles += [lambda handler, data: handler.reply(503)] * 50
    code, report = inspect_after(NO_WAITS, hub)
    assert code == 3 and "HTTP 503" in report["findings"][0]["message"] and "TOKEN" not in json.dumps(report)


@pytest.mark.processes
def test_a_server_that_ignores_range_is_named_and_not_believed(hub):
    hub.troubles.append(lambda handler, data: handler.reply(200, data))
    code, report = run_json("inspect", "acme/model", env=hub.env)
    assert code == 3 and "asked for a range" in report["findings"][0]["message"]


@pytest.mark.processes
def test_a_revision_and_a_token(hub):
    assert run_json("inspect", "acme/gated@v2", env={**hub.env, "HF_TOKEN": "hf_secret"})[1]["family"] == "nemotron_h"


@pytest.mark.parametrize(
    ("name", "env", "said"),
    [
        ("acme/gated", {"HF_TOKEN": "hf_wrong"}, "gated"),
        ("acme/absent", {}, "no such repository"),
        ("acme/model@v3", {}, "no such revision"),
        ("acme/unpaid", {}, "(HTTP 402): The organization is over its storage quota"),
        ("acme/disabled", {}, "is disabled"),
        ("acme/model", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"),
    ],
)
@pytest.mark.processes
def test_what_the_hub_refuses_is_explained(name, env, said, hub):
    code, report = run_json("inspect", name, env=hub.env | env)
    assert code == 3 and said in report["findings"][0]["message"] and "hf_wrong" not in json.dumps(report)


@pytest.mark.processes
def test_an_unreachable_hub(hub):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = run_cli(
            "inspect", "acme/model", env={**hub.env, "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        )
    assert done.returncode == 3 and "could not be reached" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.processes
def test_a_revision_reaches_the_serve_command(hub, out):
    wanted = ["vllm", "serve", "acme/model", "--revision", "v2"]
    for arguments in (["acme/model@v2", "--quick"], ["acme/model", "--quick", "--", "--revision", "v2"]):
        assert run_json("verify", *arguments, env=hub.env)[1]["serve"] == wanted
    converted = run_json("convert", "acme/model", out, "--dry-run", "--", "--revision", "v2", env=hub.env)[1]
    assert (converted["target"], converted["serve"]) == ("modelopt", ["vllm", "serve", str(out)])


@pytest.mark.parametrize("url", ["s3://bucket/model", "gs://bucket/x", Path("s3://a/b"), "https://me:pw@example.com/m"])
def test_a_url_is_a_usage_error_and_nothing_is_written(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for paths in ((url, "out"), (EXAMPLE, url)):
        with pytest.raises(ckptfix.CkptfixError, match="is a URL") as failure:
            ckptfix.convert(*paths)
        assert failure.value.exit_code == 2 and "pw" not in str(failure.value)
    assert list(tmp_path.iterdir()) == []
