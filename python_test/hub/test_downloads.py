"""Fetching a model, with the real hub client over a transport that opens no socket."""

import hashlib
import io
import itertools
import json
import shutil
from types import SimpleNamespace
from typing import NamedTuple

import fsspec
import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub import constants, utils
from safetensors.numpy import save

import easydel_like
from easydel_core import make_mesh
from easydel_like import Trainer, UserError, load_config
from easydel_like.assembly import assembly
from easydel_like.assembly.base import open_base
from easydel_like.assembly.tokenizer import RunTokenizer
from easydel_like.hub import fetching, ranges
from easydel_like.hub.files import ModelFiles, tokenizer_copy
from easydel_like.hub.loading import Form, load_weights
from easydel_like.hub.tensors import INDEX, WEIGHTS, model_tensors
from easydel_like.hub.weights import StoredWeights
from support import LORA, tensors_in, token_rows, write_model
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
        self.ranges = []  # the size of each that was sent
        self.faults = iter(())  # for each request of a range: a status, "cut" or None

    def answer(self, method, url, span=None):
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
        if span:
            return self.part_of(body, *map(int, span.removeprefix("bytes=").split("-")))
        self.sent.append(name)
        return Answer(200, headers, body)

    def part_of(self, body, first, last):
        fault = next(self.faults, None)
        if isinstance(fault, int):
            return Answer(fault, {"RateLimit": '"resolvers";r=0;t=77'})
        part = body[first : last + 1]
        part = part[: len(part) // 2 + 1] if fault == "cut" else part
        self.ranges.append(len(part))
        return Answer(206, {"Content-Range": f"bytes {first}-{last}/{len(body)}"}, part)


def beneath_httpx(hub, monkeypatch):
    client = huggingface_hub.get_session()
    httpx = __import__(type(client).__module__)  # httpx, or httpx2

    def handle(_, request):
        try:
            answer = hub.answer(request.method, str(request.url), request.headers.get("Range"))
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
            answer = hub.answer(request.method, request.url, request.headers.get("Range"))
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


@pytest.mark.parametrize(("room", "downloaded"), [(4, sorted(SHARDS)), (3.9, [])])
def test_weights_are_cached_if_they_leave_room_for_an_export(hub, disk, room, downloaded):
    disk.free = room * SHARD_BYTES
    assert model_tensors(ModelFiles(REPO))["b"].read().tolist() == [0] * 1000
    assert hub.sent == [INDEX, *downloaded]


def loaded(name):
    files = ModelFiles(name)
    source = StoredWeights(files.model_config(), model_tensors(files), files.name)
    forms = dict.fromkeys(source.parameters, Form(np.dtype("float32")))
    weights, checksums = load_weights(source, forms, make_mesh())
    return jax.device_get(weights), checksums


@pytest.fixture
def model(hub, disk, tmp_path, monkeypatch):
    """A model with experts, on a hub and in a folder. No disk has room for it."""
    folder = write_model(tmp_path / "base", "mixtral", num_hidden_layers=3)
    hub.files = {name: (folder / name).read_bytes() for name in ("config.json", WEIGHTS)}
    disk.free = 10**4
    monkeypatch.setattr(ranges, "START_BYTES", 100)
    monkeypatch.setattr(fetching, "SHARE_BYTES", 1)  # so each layer is a window
    return folder


def test_a_model_too_large_for_the_disk_is_fetched_once_in_long_runs(hub, model):
    np.testing.assert_equal(loaded(REPO), loaded(model))
    assert sum(hub.ranges) == len(hub.files[WEIGHTS]) and WEIGHTS not in hub.sent
    # The header takes two, each layer one, and the tensors outside the layers lie at both ends.
    assert len(hub.ranges) == 2 + 3 + 2


def test_only_a_window_is_held_at_a_time(hub, model):
    files = ModelFiles(REPO)
    source = StoredWeights(files.model_config(), model_tensors(files), REPO)
    [file] = files.weight_files([WEIGHTS])
    for layer in (None, 0, 1, 2):
        source.fetcher.hold(layer)
        assert 0 < sum(map(len, file.held.values())) < file.size / 3


def test_a_cut_or_a_busy_hub_is_retried_from_where_it_stopped(hub, model, monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    hub.faults = itertools.cycle(["cut", 503, "cut", 429, None])
    np.testing.assert_equal(loaded(REPO), loaded(model))
    assert sum(hub.ranges) == len(hub.files[WEIGHTS])
    assert 77 in pauses


@pytest.mark.parametrize(
    ("status", "words"),
    [(503, "in 10 tries: the answer was 503"), (403, "hf auth login"), (200, "only whole files")],
)
def test_a_range_that_cannot_be_had_names_the_remedy(hub, model, status, words):
    hub.faults = itertools.chain([None] * 3, itertools.repeat(status))
    with pytest.raises(UserError, match=words):
        loaded(REPO)


def test_a_remote_file_that_is_cut_short_is_refused(hub, model):
    hub.files[WEIGHTS] = hub.files[WEIGHTS][:-1]
    with pytest.raises(UserError, match="damaged or incomplete"):
        loaded(REPO)


def test_a_merge_fetches_its_base_once(hub, model, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "tokenizer_for", lambda *_: RunTokenizer(None, None))
    Trainer({"base_model": str(model)} | LORA, datasets=token_rows()).save(tmp_path / "adapter")
    easydel_like.export(tmp_path / "adapter", tmp_path / "merged", merge=True, base_model=REPO)
    assert sum(hub.ranges) == len(hub.files[WEIGHTS])
    np.testing.assert_equal(tensors_in(tmp_path / "merged"), tensors_in(model))


def test_a_model_at_any_fsspec_address_needs_no_disk(model):
    client = fsspec.filesystem("memory")
    client.put(str(model), "/far", recursive=True)
    try:
        np.testing.assert_equal(loaded("memory://far"), loaded(model))
    finally:
        client.rm("/far", recursive=True)


@pytest.mark.parametrize("commit", ["1" * 40, "2" * 40])
def test_cached_shards_need_no_room_even_after_a_new_commit(hub, disk, commit):
    ModelFiles(REPO).require("a.safetensors")
    hub.commit = commit
    disk.free = 2 * SHARD_BYTES
    assert sorted(model_tensors(ModelFiles(REPO))) == ["a", "b"]
    assert not hub.ranges


@pytest.fixture
def bucket():
    """The address of the same files in an object store in memory."""
    with fake_bucket() as (folder, _):
        for name, body in FILES.items():
            (folder / name).write_bytes(body)
        yield str(folder)


def test_copies_of_a_buckets_small_files_need_room(bucket, disk):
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
