"""One epoch of 32 pairs, four in an update. The rejected answer is another problem's."""

from functools import partial
from itertools import pairwise

from races.gsm8k import MODEL, problems, run_script


def pairs(split: str, count: int) -> list[dict[str, str]]:
    """Every prompt opens with the same worked example."""
    worked = problems("train", 200)[-1]
    opening = f"{worked['prompt']}{worked['completion']}\n\n"
    return [
        {"prompt": opening + x["prompt"], "chosen": x["completion"], "rejected": y["completion"]}
        for x, y in pairwise(problems(split, count + 1))
    ]


def train(library: str, output_dir: str) -> None:
    settings = {
        "output_dir": output_dir,
        "learning_rate": 2e-4,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 4,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
    }
    run_script(library, "DPO", pairs("train", 32), settings)


def judge(folders: dict[str, str]) -> None:
    import easydel_like

    for side, folder in folders.items():
        record = easydel_like.evaluate(
            base_model=MODEL,
            ref_model=MODEL,
            adapter="lora",
            lora_model_dir=folder,
            rl="dpo",
            sequence_len=1024,  # a pair shares a row
            test_datasets=pairs("test", 8),
        )
        print(f"{side}: loss on unseen pairs {record['eval_loss']:.3f}", flush=True)


SIDES = {"trl": partial(train, "trl"), "ours": partial(train, "easydel_like.trl")}
