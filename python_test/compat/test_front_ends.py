"""What holds across the three front ends, and the examples of each."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import easydel_like
from easydel_like import trl
from easydel_like.reporting.metrics_file import read_metrics
from support import environment, figures, tensors_in, token_rows, write_model, write_rows

EXAMPLES = Path(__file__).parents[2] / "examples"
CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"{n} + {n}?"},
            {"role": "assistant", "content": f"{2 * n}"},
        ]
    }
    for n in range(16)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("front_ends") / "base"))


@pytest.mark.slow
def test_one_job_written_three_ways_has_the_same_loss_at_every_step(base, tmp_path):
    devices, rows = jax.device_count(), token_rows(40)
    shared = {
        "learning_rate": 3e-3,
        "weight_decay": 0.1,
        "gradient_accumulation_steps": 2,
        "warmup_steps": 2,
    }
    from_yaml = easydel_like.train(
        base_model=base,
        output_dir=tmp_path / "yaml",
        datasets=rows,
        sequence_len=32,
        micro_batch_size=1,
        num_epochs=2,
        lr_scheduler="linear",
        max_grad_norm=0,
        gradient_checkpointing=True,
        logging_steps=1,
        save_strategy="no",
        **shared,
    ).history

    model, params = easydel_like.AutoEasyDelModelForCausalLM.from_pretrained(base)
    arguments = easydel_like.TrainArguments(
        "easydel",
        2,
        configs_to_initialize_model_class={"config": model.config},
        save_dir=str(tmp_path),
        total_batch_size=devices,
        max_sequence_length=32,
        scheduler="warm_up_linear",
        learning_rate_end=0,
        dtype=jnp.float32,
        use_wandb=False,
        do_last_save=False,
        **shared,
    )
    from_easydel = (
        easydel_like.CausalLanguageModelTrainer(arguments, rows).train({"params": params}).history
    )

    args = trl.SFTConfig(
        str(tmp_path / "trl"),
        per_device_train_batch_size=1,
        max_length=32,
        num_train_epochs=2,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        **shared,
    )
    trainer = trl.SFTTrainer(base, args, train_dataset=rows)
    trainer.train()

    losses = [figures(history) for history in (from_yaml, from_easydel, trainer.state.log_history)]
    print(*losses, sep="\n")
    assert len(losses[0]) == 2 * -(-40 // (2 * devices))
    np.testing.assert_allclose(losses[1:], [losses[0]] * 2, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "options", "folder"),
    [("train.py", ["--length", "64"], "runs/chat-lora"), ("trl_sft.py", [], "chat-lora")],
)
def test_example_scripts_train_an_adapter(base, tmp_path, script, options, folder):
    data = write_rows(tmp_path / "chats.jsonl", CHATS)
    command = [sys.executable, EXAMPLES / script, "--model", base, "--data", data, *options]
    env = environment(2, HF_DATASETS_CACHE=str(tmp_path / "cache"))
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=600)
    assert (
        json.loads((tmp_path / folder / "adapter_config.json").read_text())[
            "base_model_name_or_path"
        ]
        == base
    )
    assert all(tensor.any() for tensor in tensors_in(tmp_path / folder).values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qlora", "lora", "full"])
def test_example_configs_train(base, tmp_path, name):
    smaller = {
        "val_set_size": 0,
        "sequence_len": 64,
        "max_steps": 2,
        "warmup_steps": 0,
        "warmup_ratio": None,
    }
    result = easydel_like.train(
        EXAMPLES / f"axolotl_{name}.yaml",
        base_model=base,
        datasets=CHATS,
        output_dir=tmp_path / "out",
        dataset_prepared_path=None,
        save_strategy="no",
        **smaller,
    )
    assert len(figures(read_metrics(tmp_path / "out"))) == result.step == 2
    assert (
        tmp_path / "out" / ("config.json" if name == "full" else "adapter_config.json")
    ).exists()


def test_importing_a_front_end_starts_no_device_and_needs_no_torch():
    script = """
import sys
import easydel_like.trl
from easydel_like import SFTTrainer
import jax
jax.config.update("jax_num_cpu_devices", 3)  # it raises once a backend has started
assert not jax.distributed.is_initialized() and not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.slow
def test_an_easydel_script_may_count_devices_straight_after_its_imports(base, tmp_path):
    script = f"""
import jax
from easydel_like import (
    AutoEasyDelModelForCausalLM, CausalLanguageModelTrainer, EasyDeLXRapTureConfig, TrainArguments
)
assert len(jax.devices()) == 4
model, params = AutoEasyDelModelForCausalLM.from_pretrained({base!r})
assert not params["lm_head"]["kernel"].is_fully_addressable
arguments = TrainArguments(
    "pod", 1, configs_to_initialize_model_class={{"config": model.config}},
    rapture_config=EasyDeLXRapTureConfig(params, 4, None, ["q_proj"]),
    sharding_array=(1, 1, 2, 2), max_sequence_length=32, total_batch_size=8, use_wandb=False,
)
CausalLanguageModelTrainer(arguments, {token_rows()!r}).train()
"""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = {
            "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}",
            "JAX_NUM_PROCESSES": "2",
        }
    hosts = []
    try:
        for number in "01":  # with a disk each, as on a pod
            (tmp_path / number).mkdir()
            env = environment(2, JAX_PROCESS_ID=number, **cluster)
            hosts.append(
                subprocess.Popen([sys.executable, "-c", script], env=env, cwd=tmp_path / number)
            )
        assert [host.wait(240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert (
        tensors_in(tmp_path / "0/EasyDel-Checkpoints/pod/merged").keys() == tensors_in(base).keys()
    )
