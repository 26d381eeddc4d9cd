"""A lone CPU's steps: their page faults, and their times."""

import json
import subprocess
import sys

import pytest

from support import environment, job_keys

FAULTS = """
import resource, easydel_like, jax, jax.numpy as jnp
from easydel_like.runtime.allocator import keeping_freed_memory

easydel_like.start_runtime()
step = jax.jit(lambda x: (jnp.sin(x @ x.T) @ x).sum())  # it has 64 MB of temporaries
x = jnp.ones((4000, 8))

def fewest_faults():
    counts = [resource.getrusage(resource.RUSAGE_SELF).ru_minflt for _ in range(12) if step(x)]
    return min(after - before for before, after in zip(counts, counts[1:]))

before = fewest_faults()
with keeping_freed_memory(2**26):
    print(before, fewest_faults())
"""
SLOW_SECOND_STEP = """
import json, sys, time, easydel_like
from easydel_like.step.train_step import TrainStep

call, pauses = TrainStep.__call__, iter([0, 3, 0])
TrainStep.__call__ = lambda *arguments: time.sleep(next(pauses)) or call(*arguments)
print(json.dumps([x["step_time"] for x in easydel_like.train(json.loads(sys.argv[1])).history]))
"""


def output_of(*program):
    return subprocess.check_output([sys.executable, "-c", *program], env=environment(1), text=True)


def test_a_steps_temporaries_stay_mapped():
    usual, kept = map(int, output_of(FAULTS).split())
    assert kept < usual / 4


@pytest.mark.slow
def test_a_step_that_blocks_is_charged_its_own_time(tmp_path):
    times = json.loads(output_of(SLOW_SECOND_STEP, json.dumps(job_keys(tmp_path))))
    assert times[1] >= 3 > times[2]
