"""Several hosts as one run: starting the runtime, and agreeing."""

import json
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel_core.errors import UserError
from easydel_core.mesh import round_up
from easydel_like.console import log
from easydel_like.runtime.cluster import CLUSTER_VARIABLES, cluster_to_join
from easydel_like.runtime.failures import is_joined_too_late, is_lost_host
from easydel_like.runtime.libtpu import warn_of_old_libtpu

GOOGLE_PCI_VENDOR = "0x1ae0"
TPU_PCI_DEVICES = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
PCI_DEVICES = Path("/sys/bus/pci/devices")
HEARTBEAT_SECONDS = 60
FAREWELL_SECONDS = 3

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def start_runtime() -> None:
    """Joins the other hosts, if there are any. Calling it again does nothing."""
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "easydel-like" / "compiled"))
    if _may_use_tpu() and _has_tpu():
        warn_of_old_libtpu()  # before the backend starts, which an old libtpu may prevent
    join_hosts()
    if jax.process_index() > 0:
        log.setLevel(max(log.level, logging.ERROR))
        warnings.simplefilter("ignore")


def join_hosts() -> None:
    """The part of `start_runtime` that must come before JAX first uses a device. It starts none itself."""
    if jax.distributed.is_initialized():
        return
    cluster = cluster_to_join(os.environ, may_use_tpu=_may_use_tpu(), has_tpu=_has_tpu())
    if cluster is None:
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(**cluster._asdict(), heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    except ValueError as error:
        raise UserError(
            f"The other hosts cannot be found ({error}). Set {', '.join(CLUSTER_VARIABLES)} "
            "together, or TPU_WORKER_ID beside a list of TPU workers. If this is the only host, "
            "unset them and set TPU_WORKER_HOSTNAMES=localhost."
        ) from None
    except RuntimeError as error:
        if not is_joined_too_late(error):
            raise
        # The program has used its devices already. On a pod they have found each other, but checkpoints need more.
        if cluster.coordinator_address or jax.process_count() > 1:
            raise UserError(
                "JAX was used before the hosts were joined. Call easydel_like.start_runtime() first."
            ) from None
        return
    _die_alone_on_error()
    if jax.default_backend() == "cpu" and sys.stdout is sys.__stdout__:
        _keep_stdout_for_python()


def _keep_stdout_for_python() -> None:
    """Gloo, which joins CPUs, announces each connection on standard output, where it would spoil JSON."""
    sys.stdout.flush()
    sys.stdout = open(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)  # noqa: SIM115 (it stays open)
    os.dup2(2, 1)


def _may_use_tpu() -> bool:
    return "tpu" in (jax.config.jax_platforms or "tpu")  # type: ignore[attr-defined]


def _has_tpu() -> bool:
    """Whether TPU chips are on the PCI bus. Asking JAX would start its backend."""
    return any(
        (device / "vendor").read_text().strip() == GOOGLE_PCI_VENDOR
        and (device / "device").read_text().strip() in TPU_PCI_DEVICES
        for device in PCI_DEVICES.glob("*")
    )


def leave(status: int) -> None:
    """On several hosts, ends the process now. A normal exit would wait for the others, who wait in a collective."""
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        # Hosts that fail together get to say why before the coordinator goes.
        farewell = threading.Thread(target=jax.distributed.shutdown, daemon=True)
        farewell.start()
        farewell.join(FAREWELL_SECONDS)
        os._exit(status)


def _die_alone_on_error() -> None:
    report = sys.excepthook

    def hook(kind: Any, error: BaseException, traceback: Any) -> None:
        if is_lost_host(error):
            print(f"error: Another host has failed; see its log. Checkpoints are intact. {error}", file=sys.stderr)
        else:
            report(kind, error, traceback)
        leave(1)

    sys.excepthook = hook


def to_host(array: jax.Array) -> np.ndarray:
    """Copies a whole array into this host's memory. Every host must call this together."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def from_all_hosts(value: Any) -> list[Any]:
    """Each host's JSON value, in order. Every host must call this together."""
    if jax.process_count() == 1:
        return [value]
    own = np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(own))).max())
    padded = np.pad(own, (0, round_up(longest, 4096) - len(own)), constant_values=ord(" "))  # each length compiles
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def together(
    action: Callable[Arguments, Result], /, *arguments: Arguments.args, **keywords: Arguments.kwargs
) -> Result:
    """Runs an action that has no collectives. A user's mistake or a storage failure on one host is raised on all."""
    if jax.process_count() == 1:
        return action(*arguments, **keywords)
    problem = None
    try:
        result = action(*arguments, **keywords)
    except (UserError, OSError) as error:
        problem = [isinstance(error, UserError), str(error)]
    problems = from_all_hosts(problem)
    for host, found in enumerate(problems):
        if found:
            is_mistake, message = found
            is_everywhere = problems.count(found) == len(problems)
            raise (UserError if is_mistake else OSError)(message if is_everywhere else f"On host {host}: {message}")
    return result


def require_agreement(facts: Mapping[str, Any]) -> None:
    first, *others = from_all_hosts(dict(facts))
    for host, theirs in enumerate(others, start=1):
        differences = [
            f"{name} is {first.get(name)!r} on host 0 and {theirs.get(name)!r} on host {host}"
            for name in first | theirs
            if first.get(name) != theirs.get(name)
        ]
        if differences:
            raise UserError(
                f"The hosts disagree: {'; '.join(differences)}. Give each the same configuration and files."
            )


class Votes:
    """Turns one host's wishes into everyone's, without making the devices wait: the answer comes one call later."""

    def __init__(self, mesh: Mesh) -> None:
        self._size, self._place = mesh.size, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._tally = jax.jit(lambda votes: votes.max(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._pending: jax.Array | None = None

    def __call__(self, wishes: Sequence[int]) -> list[int]:
        """The largest value of each wish."""
        if jax.process_count() == 1:
            return list(wishes)
        own = np.array([wishes], np.int32)
        votes = jax.make_array_from_callback((self._size, len(wishes)), self._place, lambda _: own)
        earlier, self._pending = self._pending, self._tally(votes)
        return [0] * len(wishes) if earlier is None else np.asarray(earlier).tolist()
