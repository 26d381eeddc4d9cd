"""`RunConfig.replace` checks its changes as a new configuration is checked."""

import pytest

from easydel_like import UserError, load_config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learnig_rate": 1e-3}, "Did you mean 'learning_rate'"),
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"micro_batch_size": 2}, "micro_batch_size and global_batch_size are both set"),
    ],
)
def test_a_wrong_change_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        load_config(base_model="m", global_batch_size=8).replace(**changes)


def test_a_copy_has_the_change_and_remembers_which_keys_were_set():
    config = load_config(base_model="m").replace(sharding_array=[1, 2, 1, 1])
    assert config.sharding_array == (1, 2, 1, 1)
    assert config.model_fields_set == {"base_model", "sharding_array"}
