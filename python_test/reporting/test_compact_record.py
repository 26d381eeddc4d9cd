import copy
import json
import pickle
import tracemalloc

import pandas as pd

from easydel_like.reporting.compact_record import CompactRecord


def record(step=1, tensors=3):
    norms = {f"grad_norm/model.layers.{n}.lora_A.weight": step / (n + 3) for n in range(tensors)}
    return {"step": step, "loss": 0.5, "grad_norm/absent": None} | norms


def test_it_does_all_that_the_plain_dict_does():
    plain = record()
    compact = CompactRecord(plain)
    uses = [
        dict,
        len,
        list,
        repr,
        json.dumps,
        copy.copy,
        copy.deepcopy,
        lambda x: (x == plain, plain == x, x != plain, plain != x, x == {}, isinstance(x, dict)),
        lambda x: (
            {**x},
            x | {"a": 1},
            {"a": 1} | x,
            x.copy(),
            list(x.values()),
            list(reversed(x)),
        ),
        lambda x: [(key in x, x.get(key)) for key in (*plain, "other")],
        lambda x: (pickle.loads(pickle.dumps(x)), json.dumps(x, indent=1, sort_keys=True)),
        lambda x: pd.DataFrame([x]).to_json(),
    ]
    for use in uses:
        assert use(compact) == use(plain)
    for each in (compact, plain):
        each.pop("grad_norm/model.layers.1.lora_A.weight")
        each |= {"grad_norm/model.layers.0.lora_A.weight": "changed"}
    assert dict(compact) == plain


def test_a_step_of_80_layers_takes_little_more_than_its_numbers():
    tensors = 80 * 14
    CompactRecord(record(tensors=tensors))  # the names are held once
    tracemalloc.start()
    history = [CompactRecord(record(step, tensors)) for step in range(20)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held / len(history) < 1.3 * 8 * tensors
