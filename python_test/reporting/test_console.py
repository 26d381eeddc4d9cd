import io
import sys
import time

import pytest

from easydel_like.console import log, progress, stage
from easydel_like.hub.files import ModelFiles


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    return now


def work(bar, clock, steps, seconds_each, size=1):
    with bar:
        for _ in range(steps):
            clock[0] += seconds_each
            bar.update(size)
            bar.refresh()


def test_a_long_stage_shows_that_it_is_alive_until_it_ends(monkeypatch, messages):
    monkeypatch.setattr("easydel_like.console.SECONDS_BETWEEN_SIGNS_OF_LIFE", 0.01)
    with stage("Compiling"):
        while "Compiling: still at it" not in messages.text:
            time.sleep(0.01)
    time.sleep(0.05)
    assert messages.records[-1].getMessage().startswith("Compiling took")


def test_a_log_file_hears_nothing_of_quick_work(clock, capsys):
    work(progress("Loading", 10), clock, 10, 0.1)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("steps", "expected"), [(50, [20, 40, 50]), (40, [20, 40]), (5, [5])])
def test_a_log_file_gets_a_whole_line_now_and_then(clock, capsys, steps, expected):
    work(progress("Training", steps), clock, steps, 1)
    out, err = capsys.readouterr()
    assert [line.split()[2] for line in err.splitlines()] == [
        f"{count}/{steps}" for count in expected
    ]
    assert not out
    assert not set(err) & {"\r", "\x1b"}


def test_a_terminal_redraws_in_place_below_messages(clock, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    bar = progress("Training", 3)
    log.warning("careful")
    work(bar, clock, 3, 1)
    message, last, _ = (line.rpartition("\r")[2] for line in terminal.getvalue().split("\n"))
    assert message == "warning: careful"
    assert "3/3" in last


def test_large_downloads_show_progress(clock, capsys, monkeypatch):
    def download(repository, filename, *, revision, tqdm_class):
        size = {"config.json": 100, "model.safetensors": 10**8}[filename]
        work(tqdm_class(desc=f"(…)/main/{filename}", total=3 * size, unit="B"), clock, 3, 1, size)
        return filename

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for name in ("config.json", "model.safetensors"):
        ModelFiles("some/model").require(name)
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Downloading model.safetensors: 100% 300M/300M")
