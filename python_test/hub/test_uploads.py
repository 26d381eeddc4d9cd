"""Uploading an export, with the real hub client over a transport that opens no socket."""

import base64
import json
import socket
from urllib.parse import urlparse

import huggingface_hub
import jax.numpy as jnp
import pytest
from huggingface_hub import constants

import easydel_like
from easydel_like import UserError
from easydel_like.hub import shards
from easydel_like.hub.shards import Tensors
from easydel_like.hub.writing import write_folder
from support import LORA, job_keys, tensors_in
from training.fake_bucket import bucket

pytestmark = pytest.mark.skipif(
    huggingface_hub.__version__.startswith("0."), reason="the mock is of httpx's transport"
)


class Hub:
    """One account, `ada`, with at most one repository."""

    def __init__(self):
        self.role = "write"
        self.name = None
        self.private = None
        self.files = {}
        self.is_down_for_commits = False
        self.large = {}  # the content of the weights, by hash
        self.large_sent = 0
        self.large_allowed = 100

    def answer(self, path, token, body):
        if len(path) == 65:  # the storage's address of a hash
            if self.large_sent >= self.large_allowed:
                return 503, {}
            self.large[path[1:]] = body
            self.large_sent += 1
            return 200, {}
        if token != "Bearer good":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/whoami-v2":
            return 200, {"name": "ada", "orgs": [], "auth": {"accessToken": {"role": self.role}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            if self.name is None:
                self.name = f"{asked['organization']}/{asked['name']}"
                self.private = asked.get("private") or asked.get("visibility") == "private"
            return 200, {"url": f"{constants.ENDPOINT}/{self.name}"}
        if path == f"/api/models/{self.name}":
            siblings = [{"rfilename": name} for name in self.files]
            return 200, {"id": self.name, "private": self.private, "siblings": siblings}
        if path == f"/api/models/{self.name}/preupload/main":
            files = json.loads(body)["files"]
            for file in files:
                is_large = file["path"].endswith(".safetensors")
                file |= {"uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
            return 200, {"files": files}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                if each["oid"] not in self.large:
                    each["actions"] = {"upload": {"href": f"https://storage.test/{each['oid']}"}}
            return 200, {"objects": objects}
        if path == f"/api/models/{self.name}/commit/main":
            return (500, {}) if self.is_down_for_commits else self.commit(body)
        return 404, {}

    def commit(self, body):
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                self.files[line["value"]["path"]] = self.large[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                del self.files[line["value"]["path"]]
        return 200, {"commitUrl": f"{constants.ENDPOINT}/{self.name}/commit/1", "commitOid": "1"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    httpx = __import__(type(huggingface_hub.get_session()).__module__)  # httpx, or httpx2

    def handle(_, request):
        path = urlparse(str(request.url)).path
        status, content = hub.answer(path, request.headers.get("authorization"), request.read())
        headers = {"X-Error-Code": "RepoNotFound"} if status == 404 else {}
        return httpx.Response(status, headers=headers, json=content)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a socket was opened"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "good")
    monkeypatch.setattr("time.sleep", lambda _: None)
    return hub


def test_a_failed_upload_loses_nothing_and_a_second_sends_the_export_alone(hub, tmp_path):
    hub.is_down_for_commits = True
    keys = job_keys(tmp_path, max_steps=1, save_strategy="end", merge_lora=True, **LORA)
    out = tmp_path / "out"
    with pytest.raises(OSError, match=f"run `easydel-like upload {out} ada/tuned`"):
        easydel_like.train(keys, hub_model_id="tuned")
    assert tensors_in(out) and tensors_in(out / "merged") and not hub.files

    hub.is_down_for_commits = False
    (out / "notes.txt").write_text("mine")
    assert easydel_like.upload(out, "tuned").endswith("/ada/tuned")
    assert hub.private is True
    assert {"adapter_model.safetensors", "tokenizer.json", "merged/config.json"} < hub.files.keys()
    assert all(content == (out / name).read_bytes() for name, content in hub.files.items())
    private = ("notes", "metrics", "run.json", "checkpoint", ".")
    assert [name for name in hub.files if name.startswith(private)] == []

    # A whole model takes the adapter's place, which transformers would otherwise go on loading.
    hub.files["notes.md"] = b"written on the hub"
    easydel_like.export(out, tmp_path / "whole", merge=True, hub_model_id="ada/tuned")
    assert [name for name in hub.files if "safetensors" in name] == ["model.safetensors"]
    assert "notes.md" in hub.files and "adapter_config.json" not in hub.files


@pytest.mark.parametrize(
    ("token", "state", "name", "message"),
    [
        ("", {}, "tuned", "There is no token"),
        ("stale", {}, "tuned", "does not accept the token"),
        ("good", {"role": "read"}, "tuned", "may not write"),
        ("good", {}, "bob/tuned", "can write only to ada"),
        ("good", {}, "a/b/c", "expected NAME or OWNER/NAME"),
        ("good", {"name": "ada/out", "private": False}, None, "ada/out is public"),
        (
            "good",
            {"name": "ada/tuned", "private": True, "files": {"config.json": b""}},
            "tuned",
            "did not write",
        ),
    ],
)
def test_an_upload_that_would_fail_stops_the_run_at_its_start(
    token, state, name, message, hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", token)
    vars(hub).update(state)
    with pytest.raises(UserError, match=message):
        easydel_like.train(job_keys(tmp_path), push_to_hub=True, hub_model_id=name)
    assert not (tmp_path / "out").exists()


def test_an_upload_from_a_bucket_makes_no_copy_and_goes_on_from_where_it_failed(hub, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    monkeypatch.setattr("tempfile.mkdtemp", lambda *_: pytest.fail("a copy was made"))
    tensors = Tensors.held((f"t{n}", jnp.full(10, n)) for n in range(3))
    with bucket() as (folder, objects):
        write_folder(folder, tensors, {"config.json": b"{}", "easydel_like.json": b"{}"})
        hub.large_allowed = 2
        with pytest.raises(OSError, match="To try again"):
            easydel_like.upload(folder, "tuned")
        assert not hub.files
        hub.large_allowed = 3
        easydel_like.upload(folder, "tuned")
    assert len(hub.files) == 6 and hub.large_sent == 3
    assert all(content == objects[f"fake/run/{name}"] for name, content in hub.files.items())
