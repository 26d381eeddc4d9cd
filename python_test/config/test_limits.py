"""Sizes have limits, and the default learning rate suits the job."""

import re
import subprocess
import sys

import pytest

from easydel_like import RunConfig, UserError, load_config
from easydel_like.batching.batches import Batches
from easydel_like.data import Examples
from easydel_like.step.length import total_steps
from support import LORA

# A billion does no harm in these, or is checked against the model.
UNLIMITED = {"seed", "save_total_limit", "peft_layers_to_transform", "fix_untrained_tokens"}
UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
import easydel_like
for key in sys.argv[1:]:
    try:
        easydel_like.load_config(base_model="any", **{key: 10**9})
    except easydel_like.UserError as error:
        print(error)
"""


def test_a_billion_is_refused_for_every_size_under_a_cap_on_memory():
    fields = RunConfig.model_fields
    counts = {key for key, x in fields.items() if re.search(r"\bint\b", repr(x.annotation))}
    sizes = sorted({*counts, "num_epochs"} - UNLIMITED)
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, *sizes], capture_output=True, text=True, check=True
    )
    assert [line.split()[0] for line in done.stdout.splitlines()] == sizes
    assert "sequence_len is 1000000000: expected less than or equal to 4194304" in done.stdout


def test_sizes_that_multiply_have_a_limit_together():
    with pytest.raises(UserError, match="limits are 1,048,576 rows"):
        load_config(base_model="any", micro_batch_size=2**11, gradient_accumulation_steps=2**11)
    with pytest.raises(UserError, match="2,147,483,648 tokens"):
        load_config(base_model="any", global_batch_size=2**20, sequence_len=2**20)
    with pytest.raises(UserError, match="Lower num_epochs"):
        total_steps(load_config(base_model="any", num_epochs=10**5), steps_per_epoch=10**4)


def test_the_longest_run_gets_its_shape_at_once():
    examples = Examples.from_lists([([1, 2], [0, 1])] * 6)
    keys = {"packing": False, "pad_to_sequence_len": False, "shuffle": True, "seed": 0}
    assert Batches(examples, sequence_len=64, rows_per_update=4, **keys).shape(10**8) == (4, 64)


@pytest.mark.parametrize(
    ("keys", "rate"),
    [({}, 2e-5), (LORA, 2e-4), ({"rl": "dpo"}, 1e-6), (LORA | {"rl": "dpo"}, 1e-5)],
)
def test_the_default_rate_follows_the_adapter_and_the_method(keys, rate):
    assert load_config(base_model="any", **keys).learning_rate == rate
    assert load_config(base_model="any").replace(**keys).learning_rate == rate
    assert load_config(base_model="any", learning_rate=2e-5, **keys).learning_rate == 2e-5
