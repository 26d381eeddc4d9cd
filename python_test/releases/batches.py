"""Every method's first batches, as digests. Run it under a release to print that release's."""

import hashlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

import easydel_like
from easydel_like import Group, TrainingObjective
from easydel_like.batching.rows import device_batch
from easydel_like.rl.source import SampledSource
from easydel_like.sampling.sampler import Completion, Sampler
from support import EOS, LORA, write_model

STEPS = 3


def turn(role, text, **more):
    return [{"role": role, "content": text} | more]


def question(n, start=""):
    return turn("user", f"{start}{n}{'?' * (n * 7 % 11)}")


def answer(n, **more):
    return turn("assistant", f"{n}{'!' * (n * 5 % 23)}", **more)


def pairs(start=""):
    return [
        {"prompt": question(n, start), "chosen": answer(n), "rejected": answer(n + 50)}
        for n in range(20)
    ]


class Ranked(TrainingObjective):
    def examples(self, row):
        chats = [{"messages": row["prompt"] + row[side]} for side in ("chosen", "rejected")]
        return Group(chats, {"size": len(row["chosen"][0]["content"])})

    def loss(self, models, batch):
        raise AssertionError("no step is run")


CHATS = [{"messages": question(n) + answer(n)} for n in range(20)]
WEIGHTED = [{"messages": question(n) + answer(n, weight=1 / (1 + n % 3))} for n in range(20)]
TEXTS = [{"prompt": f"{n}" * n, "chosen": " a" * n, "rejected": " b"} for n in range(1, 21)]
RATED = [{"prompt": f"{n}" * n, "completion": "ab" * n, "label": n % 2} for n in range(1, 21)]
PROMPTS = [{"prompt": question(n), "level": n} for n in range(20)]
CUT = {"sequence_len": 40, "excess_length_strategy": "truncate", "max_prompt_len": 12}
ONLINE = {"reward_funcs": ["online.judges.low_ids"], "max_completion_length": 9}
JOBS = {
    "sft": (CHATS, {"val_set_size": 3}),
    "sft packed": (CHATS, {"sample_packing": True}),
    "sft padded": (CHATS, {"pad_to_sequence_len": True, "gradient_accumulation_steps": 2}),
    "sft weighted": (WEIGHTED, {}),
    "own groups": (pairs(), {"objective": Ranked(), "sequence_len": 256}),
    "dpo": (pairs(), {"rl": "dpo"}),
    "dpo with a common start": (
        pairs("Be brief. " * 6),
        {"rl": "dpo", "sharding_array": [1, 1, 4, 2]},
    ),
    "dpo packed": (pairs(), {"rl": "dpo", "sample_packing": True}),
    "dpo cut": (TEXTS, {"rl": "dpo"} | CUT),
    "orpo": (pairs(), {"rl": "orpo"}),
    "orpo cut": (TEXTS, {"rl": "orpo"} | CUT | {"excess_length_strategy": "truncate_start"}),
    "simpo": (TEXTS, {"rl": "simpo"}),
    "kto of pairs": (pairs(), {"rl": "kto"}),
    "kto cut": (RATED, {"rl": "kto"} | CUT),
    "reward": (pairs(), {"reward_model": True}),
    "distillation": (CHATS, {"teacher_model": True}),
    "distillation on policy": (
        CHATS,
        {"teacher_model": True, "kd_on_policy": 0.5, "max_completion_length": 9},
    ),
    "grpo": (PROMPTS, ONLINE | {"rl": "grpo", "num_generations": 4}),
    "grpo masked": (PROMPTS, ONLINE | {"rl": "grpo", "mask_truncated_completions": True}),
    "rloo": (PROMPTS, ONLINE | {"rl": "rloo", "rl_beta": 0}),
}


def recited(sampler, params, prompts, seed):
    """Stands in for the sampler, whose draws would depend on rounding."""
    rng = np.random.RandomState(seed)
    lengths = rng.randint(1, 10, len(prompts))
    ids = [[*rng.randint(256, size=n - 1).tolist(), EOS if n < 9 else 5] for n in lengths]
    return [Completion(each, [0.0] * len(each), each[-1] == EOS) for each in ids]


def batches_of(trainer):
    setup = trainer._run.setup
    if setup.rollouts:
        source = SampledSource(setup.rollouts, setup.batches, STEPS, show=lambda *_: None)
    else:
        source = setup.offline
    updates = (source.update(step, SimpleNamespace(params=None)) for step in range(STEPS))
    return [device_batch(update, source.shape, setup.job.mesh) for update in updates]


def described(name, base):
    rows, keys = JOBS[name]
    keys = LORA | {"sequence_len": 128, "global_batch_size": 8, "max_steps": STEPS} | keys
    keys |= {"teacher_model": str(base)} if "teacher_model" in keys else {}
    trainer = easydel_like.Trainer(base_model=str(base), datasets=[{"data": rows}], **keys)
    with mock.patch.object(Sampler, "complete", recited):
        arrays = list(map(np.asarray, jax.tree.leaves(batches_of(trainer))))
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
    return {"data": trainer.data.fingerprint, "shape": list(arrays[0].shape), "batches": digest}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        base = write_model(Path(folder, "base"))
        lines = [f"{json.dumps(name)}: {json.dumps(described(name, base))}" for name in JOBS]
    print("{\n" + ",\n".join(lines) + "\n}")
