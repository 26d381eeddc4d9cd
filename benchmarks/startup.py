"""What starting a run costs on 1, 2 and 4 hosts, with the model on a mock of the hub.

    unshare --map-root-user --net sh -c 'ip link set lo up && python benchmarks/startup.py'

Each host is a process with one CPU device and a disk of its own. It prepares the data and loads the
weights. The mock answers each request after a delay. Memory is the peak resident set of the host
that has the largest, less its arrays on the device and what it had after its imports.
"""

import argparse
import hashlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from host_memory import resident
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import easydel_like
from easydel_like.data.tokenizing import Tokenizing
from easydel_like.hub.weights import stored_shape
from easydel_like.models.config import config_from_dict
from easydel_like.models.parameters import parameters_of

REPO = "owner/model"
DELAY_SECONDS = 0.1
LAYERS_IN_A_FILE = 8
WORDS = [f"w{number}" for number in range(1000)]


class Hub(BaseHTTPRequestHandler):
    """Serves a folder as a repository, and notes the size of each answer with weights."""

    folder: Path
    sent: list[int]

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        time.sleep(DELAY_SECONDS)
        path = self.folder / self.path.rpartition("/")[2]
        exists = "/resolve/" in self.path and path.is_file()
        size = path.stat().st_size if exists else 0
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), min(int(span[2]) + 1, size)) if span else (0, size)
        self.send_response(404 if not exists else 206 if span else 200)
        etag = hashlib.sha256(path.name.encode()).hexdigest()
        headers = {"X-Repo-Commit": "1" * 40, "ETag": etag, "Content-Length": stop - start}
        headers |= {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if span else {}
        for name, value in (
            headers | ({} if exists else {"X-Error-Code": "EntryNotFound"})
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if exists and self.command == "GET":
            if path.suffix == ".safetensors":
                self.sent.append(stop - start)
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

    do_HEAD = do_GET


def write_model(folder: Path, layers: int) -> int:
    """Writes a float32 Llama with 25 MB in a layer, and returns its bytes."""
    fields = {"model_type": "llama", "vocab_size": 1024, "num_hidden_layers": layers}
    fields |= {"hidden_size": 512, "intermediate_size": 3392, "num_attention_heads": 8}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    shards: dict[str, dict[str, np.ndarray]] = {}
    for parameter in parameters_of(config_from_dict(fields)).values():
        for layer in parameter.layers:
            shard = shards.setdefault(f"{(layer or 0) // LAYERS_IN_A_FILE}.safetensors", {})
            shard[parameter.name(layer)] = np.full(stored_shape(parameter), 0.01, np.float32)
    for name, tensors in shards.items():
        save_file(tensors, folder / name)
    index = {"weight_map": {key: name for name in shards for key in shards[name]}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum((folder / name).stat().st_size for name in shards)


def write_data(folder: Path, rows: int) -> None:
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")
    tokenizer.save_pretrained(folder / "model")
    texts = np.random.default_rng(0).choice(WORDS, (rows, 30))
    with open(folder / "rows.jsonl", "w") as file:
        file.writelines(json.dumps({"text": " ".join(text)}) + "\n" for text in texts)


def be_a_host(folder: Path) -> None:
    easydel_like.start_runtime()
    make = easydel_like.Trainer
    tokenised = 0
    draft = Tokenizing._drafted

    def counting(*arguments: object) -> object:
        nonlocal tokenised
        tokenised += 1
        return draft(*arguments)

    before = resident("VmRSS")
    started = time.monotonic()
    # The hosts share this machine's cores, so none starts workers.
    with (
        mock.patch.object(Tokenizing, "_drafted", counting),
        mock.patch("easydel_like.data.spreading.MOST_WORKERS", 1),
    ):
        trainer = make(
            base_model=REPO,
            datasets=str(folder / "rows.jsonl"),
            adapter="lora",
            lora_r=8,
            lora_alpha=16,
            lora_target_modules=["q_proj"],
            bf16=False,
        )
    arrays = jax.tree.leaves(trainer.params)
    held = sum(array.addressable_data(0).nbytes for array in arrays)
    print(json.dumps([time.monotonic() - started, resident("VmHWM") - before - held, tokenised]))


def start_hosts(folder: Path, count: int, endpoint: str) -> np.ndarray:
    """Returns each host's seconds, bytes of memory and tokenised rows."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    pod = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    hosts = []
    for number in range(count):
        variables = {"HF_ENDPOINT": endpoint, "HF_HOME": tempfile.mkdtemp(dir=folder)}
        if count > 1:
            variables |= pod | {"JAX_NUM_PROCESSES": str(count), "JAX_PROCESS_ID": str(number)}
        command = [sys.executable, __file__, "--host", str(folder)]
        hosts.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE))
    return np.array([json.loads(host.communicate()[0]) for host in hosts])


def measure(layers: int, rows: int, counts: list[int]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        Hub.folder = folder / "model"
        size = write_model(Hub.folder, layers)
        write_data(folder, rows)
        with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            for count in counts:
                Hub.sent = []
                figures = start_hosts(folder, count, f"http://127.0.0.1:{server.server_port}")
                seconds, memory, tokenised = figures.max(0)
                print(
                    f"| {size / 1e9:.1f} GB | {rows:,} | {count} | {sum(Hub.sent) / size:.2f} | "
                    f"{len(Hub.sent)} | {tokenised:,.0f} | {memory / 1e6:.0f} MB | "
                    f"{seconds:.0f} s |",
                    flush=True,
                )
            server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--host", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.host:
        be_a_host(options.host)
    else:
        for layers, rows in [(8, 20_000), (80, 20_000), (8, 200_000)]:
            measure(layers, rows, options.hosts)
