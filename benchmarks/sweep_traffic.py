"""Counts the bytes that a device receives for each trial's update, alone and in a shared step.

Usage: XLA_FLAGS=--xla_force_host_platform_device_count=8 python benchmarks/sweep_traffic.py

The job is LoRA on Llama 8B, with a row of 512 tokens on each device. It needs no weights.
"""

from easydel_like import LlamaConfig, RunConfig
from easydel_like.planning.hlo import work_of
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.lanes import useful_lanes
from easydel_like.planning.plan import step_of
from easydel_like.runtime.chips import GIB
from easydel_like.step.shared_step import SharedStep

LLAMA = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)
JOB = RunConfig(
    base_model="unread",
    adapter="lora",
    lora_r=16,
    lora_alpha=32,
    lora_target_linear=True,
    sequence_len=512,
    bf16=False,  # a CPU would gather bfloat16 as float32 anyway
)

if __name__ == "__main__":
    step = step_of(job_maker(JOB, model=LLAMA)(JOB))
    for lanes in (1, 2, 4, 8):
        program = step if lanes == 1 else SharedStep(step, lanes, has_one_batch=True)
        work = work_of(program.compile().as_text() or "")
        print(f"{lanes} in a step: {work.received_bytes / lanes / GIB:.2f} GiB a trial", flush=True)
    print(f"Of 8 trials, {useful_lanes(step, 8, has_one_batch=True)} would share a step.")
