import builtins
import struct
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from easydel_like import Callback, Run, UserError, load_config
from easydel_like.reporting.dispatch import Callbacks, checked_callbacks
from easydel_like.reporting.loggers import configured_loggers
from easydel_like.reporting.model_card import model_card

RECORDS = [
    {"step": 3, "loss": 2.5, "grad_norm/lm_head.weight": 0.5, "rewards/margins": 4, "note": "text"},
    {"step": 3, "eval_loss": 1.5, "eval_rewards/margins": 2},
]


def watch(folder, callbacks=(), first_step=0, **keys):
    config = load_config(base_model="base", output_dir=str(folder), **keys)
    notify = Callbacks(
        [*configured_loggers(config), *callbacks], Run(config, 4, 4, True, first_step)
    )
    notify("on_start")
    for record in RECORDS:
        notify("on_log", record)
    notify("on_end")


def events_in(path):
    """A record is its length, a checksum, an event and another checksum."""
    from tensorboardX.proto.event_pb2 import Event

    content = path.read_bytes()
    while content:
        [length] = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_tensorboard_gets_every_figure_and_forgets_repeated_steps(tmp_path):
    watch(tmp_path, use_tensorboard=True)
    watch(tmp_path, use_tensorboard=True, first_step=2)
    fresh, resumed = (list(events_in(path)) for path in sorted(tmp_path.glob("runs/*tfevents*")))
    scalars = {(event.step, x.tag, x.simple_value) for event in fresh for x in event.summary.value}
    assert scalars == {
        (3, "train/loss", 2.5),
        (3, "grad_norm/lm_head.weight", 0.5),
        (3, "eval/loss", 1.5),
        (3, "train/rewards/margins", 4),
        (3, "eval/rewards/margins", 2),
    }
    assert [event.step for event in fresh + resumed if event.HasField("session_log")] == [0, 3]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr(builtins, "input", lambda *_: pytest.fail("It asked for input."))
    import wandb

    yield wandb
    wandb.teardown()


def test_wandb_logs_offline(tmp_path, wandb, messages):
    watch(tmp_path, wandb_project="a-project", wandb_name="a-name", wandb_mode="offline")
    [path] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    content = path.read_bytes()
    for expected in (
        b"a-project",
        b"a-name",
        b"train/loss",
        b"2.5",
        b"eval/loss",
        b"1.5",
        b"eval/rewards/margins",
        b"sequence_len",
    ):
        assert expected in content
    assert "failed" not in messages.text
    assert wandb.run is None


def test_wandb_with_no_key_warns_and_goes_offline_without_asking(
    tmp_path, wandb, monkeypatch, messages
):
    login = mock.create_autospec(wandb.login, return_value=False)
    init = mock.create_autospec(wandb.init, return_value=mock.Mock(dir="files"))
    monkeypatch.setattr(wandb, "login", login)
    monkeypatch.setattr(wandb, "init", init)
    watch(tmp_path, use_wandb=True, wandb_mode="online")
    login.assert_called_once_with(prompt=False, verify=False)
    assert init.call_args.kwargs["mode"] == "offline"
    assert init.call_args.kwargs["settings"].finish_timeout > 0
    assert "wandb sync" in messages.text


@pytest.mark.parametrize(
    ("package", "extra"), [("tensorboardX", "tensorboard"), ("wandb", "wandb")]
)
def test_a_missing_package_says_what_to_install(monkeypatch, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=f"`pip install {package}`"):
        configured_loggers(load_config({"base_model": "base", f"use_{extra}": True}))


def test_idle_wandb_keys_are_noted(messages):
    assert not configured_loggers(
        load_config(base_model="base", use_wandb=False, wandb_project="p")
    )
    assert "No effect here: wandb_project" in messages.text


def test_a_failure_ends_one_callback_and_touches_nothing_else(tmp_path, messages):
    class Faulty(Callback):
        def on_log(self, run, record):
            calls.append("on_log")
            record.clear()
            raise OSError("no space left")

        def on_end(self, run):
            calls.append("on_end")

    calls, steps = [], []
    (tmp_path / "runs").write_text("in TensorBoard's way")
    sound = SimpleNamespace(on_log=lambda _, record: steps.append(record["step"]))
    watch(tmp_path, [Faulty(), sound], use_tensorboard=True)
    assert (calls, steps) == (["on_log", "on_end"], [3, 3])
    assert "TensorBoardLogger.on_start failed" in messages.text
    assert messages.text.count("no space left") == 1


@pytest.mark.parametrize("mistake", [print, Callback])
def test_what_would_never_be_called_is_refused(mistake):
    with pytest.raises(UserError, match="is no callback"):
        checked_callbacks([mistake])


def test_a_model_card_keeps_zeros_and_hides_local_folders():
    config = load_config(
        base_model="/home/someone/base", datasets=[{"path": "/home/someone/a|b.jsonl"}]
    )
    card = model_card(config, None, {"loss": 0.0, "eval_loss": None}, is_adapter=False, notes=[])
    assert {"| loss | 0 |", r"| data | a\|b.jsonl |"} <= set(card.splitlines())
    assert "someone" not in card
    assert "eval_loss" not in card
