"""Several hosts as one run: starting the runtime, and agreeing."""

import json
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel_core.errors import UserError
from easydel_core.mesh import round_up
from easydel_like.console import log
from easydel_like.runtime.allocator import compute_in_calling_thread
from easydel_like.runtime.cluster import CLUSTER_VARIABLES, cluster_to_join
from easydel_like.runtime.failures import is_joined_too_late, is_lost_host
from easydel_like.runtime.libtpu import warn_of_old_libtpu

GOOGLE_PCI_VENDOR = "0x1ae0"
TPU_PCI_DEVICES = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
PCI_DEVICES = Path("/sys/bus/pci/devices")
HEARTBEAT_SECONDS = 60
SHUTDOWN_SECONDS = 3
MESSAGE_BLOCK_BYTES = 4096  # messages are padded to a multiple, since each length compiles anew
GATHERED_BYTES = 2**27  # the most that `gather_bytes` puts on a device at once

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def start_runtime() -> None:
    """Joins the other hosts, if there are any, and turns JAX's compilation cache on.

    `train` and the other functions call it themselves. Call it first only in a program that uses
    JAX before them on several hosts, since hosts cannot be joined once a device is in use. On every
    host but the first, it also hides messages and warnings. Calling it again does nothing.

    Raises:
      UserError: If the other hosts cannot be found, or JAX has used its devices already.

    Example:
      >>> easydel_like.start_runtime()
      >>> jax.device_count()  # of the whole pod
    """
    if _may_use_tpu() and _has_tpu():
        warn_of_old_libtpu()  # before the backend starts, which an old libtpu may prevent
    join_hosts()
    compute_in_calling_thread()
    # On CPUs, a program from the cache may run its collectives out of order, and hang.
    is_cache_safe = jax.default_backend() != "cpu" or jax.device_count() == 1
    if is_cache_safe and jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "easydel-like" / "compiled"))
    if jax.process_index() > 0:
        log.setLevel(max(log.level, logging.ERROR))
        warnings.simplefilter("ignore")


def join_hosts() -> None:
    """Joins the other hosts. It must come before JAX first uses a device."""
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
        # A pod's devices find each other without this, but checkpoints need JAX's coordinator.
        if cluster.coordinator_address or jax.process_count() > 1:
            raise UserError(
                "JAX was used before the hosts were joined. "
                "Call easydel_like.start_runtime() first."
            ) from None
        return
    _leave_on_uncaught_error()
    if jax.default_backend() == "cpu":
        # The hosts can hang if one runs a cached program, and another compiles its own.
        jax.config.update("jax_enable_compilation_cache", False)
        if sys.stdout is sys.__stdout__:
            _keep_stdout_for_python()


def _keep_stdout_for_python() -> None:
    """Sends what native code prints to standard error, and leaves standard output to Python.

    Gloo, which joins CPUs, announces each connection on standard output, where it would spoil JSON.
    """
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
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
    """Ends the process at once if it is one of several hosts, and otherwise does nothing.

    A normal exit would wait for the other hosts, which wait for this one in a collective.
    """
    if jax.distributed.is_initialized() and jax.process_count() > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        # Hosts that fail together get to say why before the coordinator goes.
        shutdown = threading.Thread(target=jax.distributed.shutdown, daemon=True)
        shutdown.start()
        shutdown.join(SHUTDOWN_SECONDS)
        os._exit(status)


def _leave_on_uncaught_error() -> None:
    earlier_hook = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if is_lost_host(error):
            message = "Another host has failed; see its log. Checkpoints are intact."
            print(f"error: {message} {error}", file=sys.stderr)
        else:
            earlier_hook(kind, error, traceback)
        leave(1)

    sys.excepthook = hook


def to_host(array: jax.Array) -> np.ndarray:
    """Copies a whole array into this host's memory. Every host must call this together."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def to_one_host(array: jax.Array, host: int) -> np.ndarray | None:
    """Is `to_host` for one host, and gives the others None. Every host must call this together."""
    if not array.is_fully_addressable:
        assert isinstance(array.sharding, NamedSharding)
        everywhere = NamedSharding(array.sharding.mesh, PartitionSpec())
        array = jax.block_until_ready(jax.device_put(array, everywhere))
    return np.asarray(array) if host == jax.process_index() else None


def from_all_hosts(value: Any) -> list[Any]:
    """Returns each host's value, sent as JSON, in order. Every host must call this together."""
    if jax.process_count() == 1:
        return [value]
    own = np.frombuffer(json.dumps(value, default=str).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(own))).max())
    padding = round_up(longest, MESSAGE_BLOCK_BYTES) - len(own)
    padded = np.pad(own, (0, padding), constant_values=ord(" "))
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def own_share(count: int, group_size: int = 1) -> range:
    """Returns this host's share of so many items, in whole groups."""
    bounds = np.linspace(0, count // group_size, jax.process_count() + 1).astype(int) * group_size
    return range(*bounds[jax.process_index() :][:2])


def gather_bytes(own: np.ndarray, kept_hosts: Sequence[int] | None = None) -> np.ndarray:
    """Sends this host's bytes through the devices. Every host must call this together.

    Returns:
      The bytes of `kept_hosts`, or else of all hosts, end to end.
    """
    count = jax.process_count()
    if count == 1 and kept_hosts is None:
        return own
    sizes = from_all_hosts(len(own))
    hosts = range(count) if kept_hosts is None else kept_hosts
    joined = np.empty(sum(sizes[host] for host in hosts), np.uint8)
    places = np.split(joined, np.cumsum([sizes[host] for host in hosts], dtype=int)[:-1])
    # A power of two, since each length compiles anew.
    step = 1 << max(min(max(sizes), GATHERED_BYTES // count), MESSAGE_BLOCK_BYTES).bit_length() - 1
    for start in range(0, max(sizes), step):
        sent = own[start : start + step]
        words = np.pad(sent, (0, step - len(sent))).view(np.uint32)
        received = multihost_utils.process_allgather(words).view(np.uint8)
        for host, place in zip(hosts, places, strict=False):
            wanted = place[start : start + step]
            wanted[:] = received[host, : len(wanted)]
    return joined


class _Failure(NamedTuple):
    is_user_error: bool
    message: str


def together(
    action: Callable[Arguments, Result], /, *arguments: Arguments.args, **keywords: Arguments.kwargs
) -> Result:
    """Runs an action on every host, and raises on all of them if it fails on any.

    That covers a `UserError` and an `OSError`. If the action has collectives, each must follow a
    `together` of its own, with nothing between them that may fail.
    """
    if jax.process_count() == 1:
        return action(*arguments, **keywords)
    own_failure = None
    try:
        result = action(*arguments, **keywords)
    except (UserError, OSError) as error:
        if getattr(error, "is_on_all_hosts", False):  # a host that failed earlier has left already
            raise
        own_failure = _Failure(isinstance(error, UserError), str(error))
    failures = [_Failure(*sent) if sent else None for sent in from_all_hosts(own_failure)]
    for host, failure in enumerate(failures):
        if failure is None:
            continue
        message = failure.message
        if any(other != failure for other in failures):
            message = f"On host {host}: {message}"
        shared: Any = UserError(message) if failure.is_user_error else OSError(message)
        shared.is_on_all_hosts = True
        raise shared
    return result


def require_agreement(facts: Mapping[str, object]) -> None:
    """Refuses to go on unless all hosts have the same facts. Every host must call this together."""
    first, *others = from_all_hosts(dict(facts))
    for host, theirs in enumerate(others, start=1):
        differences = [
            f"{name} is {first.get(name)!r} on host 0 and {theirs.get(name)!r} on host {host}"
            for name in first | theirs
            if first.get(name) != theirs.get(name)
        ]
        if differences:
            raise UserError(
                f"The hosts disagree: {'; '.join(differences)}. "
                "Give each the same configuration and files."
            )


class Votes:
    """A maximum over the hosts, by which one host's request to stop or save becomes everyone's.

    On several hosts the answer comes one call later, so that the devices never wait for it.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._device_count = mesh.size
        self._row_per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        replicated = NamedSharding(mesh, PartitionSpec())
        self._maximum = jax.jit(lambda votes: votes.max(0), out_shardings=replicated)
        self._pending: jax.Array | None = None

    def __call__(self, requests: Sequence[int]) -> list[int]:
        """Sends this host's requests, and returns the largest value of each over the hosts."""
        if jax.process_count() == 1:
            return list(requests)
        row = np.array([requests], np.int32)
        shape = (self._device_count, len(requests))
        votes = jax.make_array_from_callback(shape, self._row_per_device, lambda _: row)
        earlier = self._pending
        self._pending = self._maximum(votes)
        if earlier is None:
            return [0] * len(requests)
        return np.asarray(earlier).tolist()
