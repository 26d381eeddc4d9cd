"""Real hosts on 127.0.0.1. Run as a script, this is one: it does jobs and notes how each went."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import easydel_like
from support import environment
from training import fake_gcs


class Signal(easydel_like.Callback):
    """Sends this process a real signal during an update."""

    on_every_host = True

    def __init__(self, name, step, times=1):
        self.number, self.step, self.times = signal.Signals[name], step, times

    def on_step(self, run):
        for _ in range(self.times * (run.step == self.step)):
            signal.raise_signal(self.number)


@contextlib.contextmanager
def started(commands, folder):
    """A host for each command, with two devices. They write `N.out` and `N.err` in `folder`."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    shared = {"PYTHONPATH": os.pathsep.join(paths), "JAX_NUM_PROCESSES": str(len(commands))}
    shared |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    hosts = []
    try:
        for number, command in enumerate(commands):
            with (
                open(folder / f"{number}.out", "w") as out,
                open(folder / f"{number}.err", "w") as err,
            ):
                variables = environment(2, JAX_PROCESS_ID=str(number), USE_TORCH="0", **shared)
                hosts.append(subprocess.Popen(command, env=variables, stdout=out, stderr=err))
        yield hosts
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def log_of(folder, host):
    """Without Gloo's greetings, whose pieces the threads of two devices interleave."""
    greeting = re.compile(
        r"(\[Gloo\] Rank|is connected to|peer ranks\.|Expected number of [a-z ]*:|[\d\s])*"
    )
    lines = (folder / f"{host}.err").read_text().splitlines(keepends=True)
    return "".join(line for line in lines if not greeting.fullmatch(line))


def wait_for(condition, *processes, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.01)


def on_two_hosts(folder, jobs):
    """Each job is a pair of configurations. Returns a pair of outcomes for each."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    with started([[sys.executable, __file__, folder]] * 2, folder) as hosts:
        statuses = [host.wait(600) for host in hosts]
    assert statuses == [0, 0], [(folder / f"{number}.err").read_text()[-3000:] for number in (0, 1)]
    outcomes = [json.loads((folder / f"{number}.json").read_text()) for number in (0, 1)]
    return {name: [each[name] for each in outcomes] for name in jobs}


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past it fail, as on a full disk. Python ignores the signal that would go with that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def own_loop(keys):
    """Returns what a short loop on a `Learner` measures, after it has gone back to a checkpoint."""
    learner = easydel_like.Learner(keys)
    learner.save_state(keys["output_dir"])
    for _ in range(2):
        learner.load_state(keys["output_dir"])
        answers = learner.sample([[1, 2, 3]], easydel_like.Sampling(4, temperature=1), samples=3)
        rows = [{"input_ids": [1, 2, 3, *answer.ids]} for answer in answers]
        log_probs = [float(each.sum()) for each in learner.forward_backward(rows)]
        metrics = learner.optim_step(learning_rate=1e-2)
    learner.save(Path(keys["output_dir"], "export"))
    return {"numbers": [*log_probs, metrics["loss"], metrics["grad_norm"]]}


def _job(*, constants=(), remove=None, **keys):
    """`constants` are values by their dotted names, and `remove` is a folder that is lost first."""
    from easydel_like.data.tokenizing import Tokenizing
    from easydel_like.hub.ranges import RemoteFile
    from easydel_like.hub.shards import ShardFile

    if remove:
        shutil.rmtree(remove)
    with contextlib.ExitStack() as stack:
        for name, value in dict(constants).items():
            stack.enter_context(mock.patch(name, value))
        fetch, draft, finish = (
            stack.enter_context(
                mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))
            )
            for kind, name in [
                (RemoteFile, "read_into"),
                (Tokenizing, "_drafted"),
                (ShardFile, "finish"),
            ]
        )
        outcome = _do(**keys)
    return outcome | {
        "bytes_fetched": sum(len(call.args[1]) for call in fetch.call_args_list),
        "rows_tokenised": draft.call_count,
        "files_written": finish.call_count,
    }


def _do(*, own=False, signal=None, prompt=None, fail=None, leave=None, **keys):
    """`fail` names a function that raises as storage would, and `leave` a file left by a kill."""
    from easydel_like.hub.tensors import StoredTensor

    if own:
        return own_loop(keys)
    if leave:
        Path(leave).parent.mkdir(parents=True)
        Path(leave).write_text("half")
    sizes, read = [], StoredTensor.read

    def counting(tensor, index=()):
        part = read(tensor, index)
        sizes.append(part.size)
        return part

    try:
        trainer = easydel_like.Trainer(keys, callbacks=[Signal(*signal)] if signal else [])
        failing = (
            mock.patch(fail, side_effect=OSError("Broken disk"))
            if fail
            else contextlib.nullcontext()
        )
        with mock.patch.object(StoredTensor, "read", counting), failing:
            result = trainer.train()
    except easydel_like.TrainingInterrupted as interrupted:
        result = interrupted.result
    except (easydel_like.UserError, OSError) as error:
        return {"error": f"{type(error).__name__}: {error}"}
    answer = prompt and trainer.generate(prompt, max_new_tokens=6)
    return vars(result) | {"answer": answer, "elements_read": sum(sizes)}


if __name__ == "__main__":
    folder, host = Path(sys.argv[1]), int(os.environ["JAX_PROCESS_ID"])
    if root := os.environ.get(fake_gcs.ROOT_VARIABLE):
        fake_gcs.install(Path(root))
    outcomes = {
        name: _job(**pair[host])
        for name, pair in json.loads((folder / "jobs.json").read_text()).items()
    }
    (folder / f"{host}.json").write_text(json.dumps(outcomes))
