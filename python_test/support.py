"""Tiny checkpoints and runs, made with no torch and no download."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from easydel_like.hub.weights import stored_shape
from easydel_like.models.config import config_from_dict
from easydel_like.models.declaration import Role
from easydel_like.models.parameters import parameters_of
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.sampler import Sampler, SamplerSize

VOCABULARY = 264  # 256 bytes, the special tokens, and spare rows
BOS, EOS = 256, 257
TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<done>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
GEMMA = SMALL | {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 12}
FAMILIES = {
    "llama": SMALL,
    "mistral": SMALL | {"sliding_window": 5},
    "qwen2": SMALL | {"tie_word_embeddings": True},
    "qwen3": SMALL | {"head_dim": 16},
    "gemma": SMALL | {"head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 3, "sliding_window_pattern": 2},
    "phi3": SMALL | {"partial_rotary_factor": 0.5},
    "olmo": SMALL | {"clip_qkv": 0.7},
    "olmo2": SMALL,
    "gpt2": {
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "eos_token_id": EOS,
    },
    "mixtral": SMALL | {"num_local_experts": 4},
    "qwen3_moe": SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}


def model_config(family="llama", **changes):
    return config_from_dict(FAMILIES.get(family, SMALL) | {"model_type": family} | changes)


def write_tokenizer(folder, template=TEMPLATE):
    """A token for each byte. It adds nothing to text, and pads with its EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE(dict(zip(alphabet, range(256), strict=True)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(["<bos>", "<eos>", "<turn>", "<done>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    settings |= {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(folder, family="llama", *, seed=0, dtype="float32", edit=None, **changes):
    """Writes a checkpoint in which every tensor is random, so leaving any out shows.

    `edit` may change the dict of tensors before it is saved.
    """
    folder = Path(folder)
    folder.mkdir(parents=True)
    config = model_config(family, **changes)
    rng = np.random.default_rng(seed)
    tensors = {}
    for parameter in parameters_of(config).values():
        mean = 1.0 if parameter.role is Role.NORM else 0.0
        for layer in parameter.layers:
            for name in parameter.names(layer):
                tensors[name] = rng.normal(mean, 0.15, stored_shape(parameter)).astype(dtype)
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config.as_given()))
    write_tokenizer(folder)
    return folder


def token_rows(count=16, longest=24, seed=0):
    """Of very different lengths, each with a masked prompt."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        ids = [*rng.integers(256, size=rng.integers(3, longest)).tolist(), EOS]
        prompt = rng.integers(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def job_keys(folder, base=None, **keys):
    """A short run's configuration. It writes a model and data in `folder` if they are not there."""
    folder = Path(folder)
    if base is None:
        base = folder / "base" if (folder / "base").exists() else write_model(folder / "base")
    return {
        "base_model": str(base),
        "datasets": [{"path": write_rows(folder / "rows.jsonl", token_rows())}],
        "output_dir": str(folder / "out"),
        "sequence_len": 32,
        "global_batch_size": 8,
        "max_steps": 3,
        "shuffle": False,
        "learning_rate": 3e-3,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "logging_steps": 1,
        "save_strategy": "no",
    } | keys


def greedy_ids(model, params, prompts, tokens):
    size = SamplerSize(len(prompts), max(map(len, prompts)))
    sampler = Sampler.of(model, model.mesh_of(params), Sampling(tokens), size)
    return [completion.ids for completion in sampler(params, prompts)]


def figures(history, name="loss"):
    return [line[name] for line in history if "loss" in line]


def tensors_in(folder):
    return {
        name: tensor
        for path in Path(folder).glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def command(*arguments):
    return [sys.executable, "-m", "easydel_like", *map(str, arguments)]


def environment(devices=1, **more):
    flags = os.environ["XLA_FLAGS"].replace("device_count=8", f"device_count={devices}")
    if "JAX_PROCESS_ID" in more:
        # Hosts cache nothing. Under the other scheduler, a collective can overtake a loop's, and
        # Gloo then pairs the wrong messages.
        flags = flags.replace("optimized_scheduler=false", "optimized_scheduler=true")
    return os.environ | {"XLA_FLAGS": flags} | more


def run_command(*arguments, devices=1):
    return subprocess.run(
        command(*arguments), env=environment(devices), capture_output=True, text=True, timeout=600
    )
