"""Fetching a model, with the real hub client over a transport that opens no socket."""

import hashlib
import io
import json
import shutil
from types import SimpleNamespace
from typing import NamedTuple

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, utils
from safetensors.numpy import save

from easydel_like import Trainer, UserError, load_config
from easydel_like.assembly import assembly
from easydel_like.assembly.base import open_base
from easydel_like.assembly.tokenizer import RunTokenizer
from easydel_like.hub.files import ModelFiles, tokenizer_copy
from easydel_like.hub.tensors import INDEX, WEIGHTS, model_tensors
from support import LORA, token_rows, write_model
from training.fake_bucket import bucket as fake_bucket

REPO = "org/model"
SHARDS = {f"{name}.safetensors": save({name: np.zeros(1000, np.float32)}) for name in "ab"}
SHARD_BYTES = len(SHARDS["a.safetensors"])
FILES = SHARDS | {
    "config.json": b"{}",
    "generation_config.json": b'{"eos_token_id": 7}',
    INDEX: json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}).encode(),
}


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes = b""


class Hub:
    """One repository. `failures` gives a status, or TimeoutError, for an HTTP method."""

    def __init__(self):
        self.files = dict(FILES)
        self.commit = "1" * 40
        self.failures = {}
        self.sent = []
        self.is_mirror = False

    def answer(self, method, url):
        if failure := self.failures.get(method):
            if failure is TimeoutError:
                raise TimeoutError
            return Answer(failure, {})
        if f"/{REPO}/resolve/" not in url:
            return Answer(404, {"X-Error-Code": "RepoNotFound"})
        name = url.rpartition("/")[2]
        headers = {"X-Repo-Commit": self.commit}
        if name not in self.files and self.is_mirror:
            return Answer(404, {})
        if name not in self.files:
            return Answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        body = self.files[name]
        headers |= {"ETag": hashlib.sha256(body).hexdigest(), "Content-Length": str(len(body))}
        if method == "HEAD":
            return Answer(200, headers)
        self.sent.append(name)
        return Answer(200, headers, body)


def beneath_httpx(hub, monkeypatch):
    client = huggingface_hub.get_session()
    httpx = __import__(type(client).__module__)  # httpx, or httpx2

    def handle(_, request):
        try:
            answer = hub.answer(request.method, str(request.url))
        except TimeoutError:
            raise httpx.ReadTimeout("timed out") from None
        return httpx.Response(
            answer.status, headers=answer.headers, stream=httpx.ByteStream(answer.body)
        )

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", handle)


def beneath_requests(hub, monkeypatch):
    import requests
    import urllib3

    def send(adapter, request, **_):
        try:
            answer = hub.answer(request.method, request.url)
        except TimeoutError:
            raise requests.ReadTimeout("timed out") from None
        body = io.BytesIO(answer.body)
        raw = urllib3.HTTPResponse(
            body,
            answer.headers,
            answer.status,
            preload_content=False,
            request_method=request.method,
        )
        return adapter.build_response(request, raw)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    utils.reset_sessions()  # a session remembers that it was offline


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    if huggingface_hub.__version__.startswith("0."):
        beneath_requests(hub, monkeypatch)
        yield hub
        utils.reset_sessions()
    else:
        beneath_httpx(hub, monkeypatch)
        yield hub


@pytest.fixture
def disk(monkeypatch):
    usage = SimpleNamespace(free=10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    return usage


@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(
    ("failure", "words"),
    [(429, "answered 429"), (503, "answered 503"), (TimeoutError, "did not answer")],
)
def test_a_failing_hub_is_not_a_missing_file(hub, method, failure, words):
    files = ModelFiles(REPO)
    files.require("config.json")
    hub.failures[method] = failure
    with pytest.raises(UserError, match=f"{words}.*generation_config.json. Try again"):
        files.json("generation_config.json", optional=True)
    with pytest.raises(UserError, match=words):
        model_tensors(files)
    hub.failures.clear()
    assert files.json("generation_config.json", optional=True) == {"eos_token_id": 7}


def test_a_model_that_was_fetched_opens_while_the_hub_is_down(hub):
    model_tensors(ModelFiles(REPO))
    hub.failures["HEAD"] = 503
    assert sorted(model_tensors(ModelFiles(REPO))) == ["a", "b"]


def test_a_missing_file_or_repository_is_reported_as_missing(hub):
    assert ModelFiles(REPO).find("adapter_config.json") is None
    with pytest.raises(UserError, match="Check the name"):
        ModelFiles("org/other").find("config.json")


def test_a_mirrors_bare_404_is_a_missing_file(hub):
    hub.is_mirror = True
    assert ModelFiles(REPO).find("adapter_config.json") is None
    assert sorted(model_tensors(ModelFiles(REPO))) == ["a", "b"]


def test_offline_the_cache_is_all_there_is(hub, monkeypatch):
    ModelFiles(REPO).require("config.json")
    monkeypatch.setattr("easydel_like.hub.downloads.is_offline", lambda: True)
    hub.failures["HEAD"] = TimeoutError
    assert ModelFiles(REPO).find("adapter_config.json") is None
    with pytest.raises(UserError, match=r"not cached. Unset HF_HUB_OFFLINE"):
        model_tensors(ModelFiles(REPO))
    with pytest.raises(UserError, match=r"no folder here.*HF_HUB_OFFLINE is set"):
        ModelFiles("org/other").find("config.json")


def test_no_shard_is_downloaded_unless_all_fit(hub, disk):
    disk.free = 2 * SHARD_BYTES - 1
    with pytest.raises(UserError, match=r"Downloading org/model needs.*HF_HUB_CACHE"):
        model_tensors(ModelFiles(REPO))
    assert hub.sent == [INDEX]


def test_a_single_file_of_weights_needs_room_too(hub, disk):
    hub.files[WEIGHTS] = SHARDS["a.safetensors"]
    disk.free = SHARD_BYTES - 1
    with pytest.raises(UserError, match="disk space"):
        model_tensors(ModelFiles(REPO))
    assert hub.sent == []


@pytest.mark.parametrize("commit", ["1" * 40, "2" * 40])
def test_cached_shards_need_no_room_even_after_a_new_commit(hub, disk, commit):
    ModelFiles(REPO).require("a.safetensors")
    hub.commit = commit
    disk.free = SHARD_BYTES
    assert sorted(model_tensors(ModelFiles(REPO))) == ["a", "b"]


@pytest.fixture
def bucket():
    """The address of the same files in an object store in memory."""
    with fake_bucket() as (folder, _):
        for name, body in FILES.items():
            (folder / name).write_bytes(body)
        yield str(folder)


def test_copies_from_a_bucket_need_room(bucket, disk):
    disk.free = 2 * SHARD_BYTES - 1
    with pytest.raises(UserError, match=f"Copying {bucket} needs.*TMPDIR"):
        model_tensors(ModelFiles(bucket))
    disk.free += 1
    assert sorted(model_tensors(ModelFiles(bucket))) == ["a", "b"]
    disk.free = 1
    with pytest.raises(UserError, match="TMPDIR"):
        tokenizer_copy(bucket)


@pytest.mark.parametrize(
    "shard", ["../a.safetensors", "x/../../a.safetensors", "{}/a.safetensors", "", 3]
)
def test_a_shard_outside_the_folder_is_refused(tmp_path, shard):
    folder = tmp_path / "model"
    (folder / "x").mkdir(parents=True)
    (tmp_path / "a.safetensors").write_bytes(SHARDS["a.safetensors"])
    name = shard.format(tmp_path) if isinstance(shard, str) else shard
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(UserError, match="no file inside that folder"):
        model_tensors(ModelFiles(folder))


def test_an_adapter_names_its_bases_commit_and_reopens_on_it(hub, tmp_path, monkeypatch):
    local = write_model(tmp_path / "base", num_hidden_layers=1)
    hub.files = {name: (local / name).read_bytes() for name in ("config.json", WEIGHTS)}
    monkeypatch.setattr(assembly, "tokenizer_for", lambda *_: RunTokenizer(None, None))
    keys = {"base_model": REPO}
    Trainer(keys | LORA, datasets=token_rows()).save(tmp_path / "adapter")
    trained_on, hub.commit = hub.commit, "2" * 40
    assert ModelFiles(tmp_path / "adapter").json("adapter_config.json")["revision"] == trained_on
    going_on = load_config(keys, adapter="lora", lora_model_dir=str(tmp_path / "adapter"))
    assert open_base(going_on).files.revision == trained_on
    assert open_base(going_on.replace(revision_of_model="main")).files.revision == hub.commit
    assert open_base(going_on.replace(base_model=str(local))).files.revision is None
