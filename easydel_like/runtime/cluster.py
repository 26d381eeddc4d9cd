"""Whether this process is one of several hosts, read from its environment variables."""

from collections.abc import Mapping
from typing import NamedTuple

from easydel_core.errors import UserError

CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")


class Cluster(NamedTuple):
    """Arguments of `jax.distributed.initialize`. JAX finds those that are None."""

    coordinator_address: str | None = None
    num_processes: int | None = None
    process_id: int | None = None
    cluster_detection_method: str | None = None


def cluster_to_join(
    environment: Mapping[str, str], *, may_use_tpu: bool, has_tpu: bool
) -> Cluster | None:
    """Returns the cluster that the variables describe, or None for a host that runs alone.

    Args:
      environment: The process's environment variables.
      may_use_tpu: Whether JAX's choice of platforms allows a TPU.
      has_tpu: Whether the machine has TPU chips.
    """
    address, count, number = (environment.get(name, "") for name in CLUSTER_VARIABLES)
    if count or number:
        is_numbered = count.isdecimal() and number.isdecimal() and int(number) < int(count)
        if not (is_numbered and _has_port(address)):
            raise UserError(
                f"Set {', '.join(CLUSTER_VARIABLES)} together, as HOST:PORT, N and 0 to N-1. "
                f"They are {[address, count, number]}."
            )
        return Cluster(address, int(count), int(number), cluster_detection_method="deactivate")
    if address and not _has_port(address):
        raise UserError(f"JAX_COORDINATOR_ADDRESS is {address!r}: expected HOST:PORT.")
    if may_use_tpu and _is_only_host(environment):
        return None
    if address:
        return Cluster(address)
    if not may_use_tpu:
        return None
    if _worker_addresses(environment):
        return Cluster()
    # JAX asks Cloud TPU's metadata service, which Kaggle and Colab do not have.
    return Cluster() if has_tpu and "TPU_SKIP_MDS_QUERY" not in environment else None


def _has_port(address: str) -> bool:
    host, _, port = address.rpartition(":")
    return bool(host) and port.isdecimal()


def _worker_addresses(environment: Mapping[str, str]) -> list[str]:
    """Lists the slice's workers, from the variable that JAX prefers. Kaggle has one, `local`."""
    listed = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    return listed.split(",") if listed else []


def _is_only_host(environment: Mapping[str, str]) -> bool:
    """Whether libtpu is told of no other host, as when one worker of a pod is used by itself."""
    if environment.get("MEGASCALE_NUM_SLICES", "") not in ("", "1"):
        return False
    bounds = environment.get("TPU_PROCESS_BOUNDS") or environment.get("TPU_HOST_BOUNDS", "")
    return bounds.replace(" ", "") == "1,1,1" or len(_worker_addresses(environment)) == 1
