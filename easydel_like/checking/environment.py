"""The versions and devices that a bug report needs."""

import os
import platform
from importlib import metadata
from typing import Any

import jax

from easydel_like import __version__

PACKAGES = ("jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "transformers", "gcsfs")
FLAG_VARIABLES = ("LIBTPU_INIT_ARGS", "XLA_FLAGS")


def versions() -> dict[str, str | None]:
    """Of Python, this library, the packages that matter (None if absent) and the backend."""
    backend = " ".join(jax.devices()[0].client.platform_version.split())
    packages = {name: _version_of(name) for name in PACKAGES}
    own = {"easydel-like": __version__, "python": platform.python_version()}
    return own | packages | {"backend": backend}


def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def compiler_flags() -> dict[str, str]:
    return {name: os.environ[name] for name in FLAG_VARIABLES if os.environ.get(name)}


def devices() -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "count": jax.device_count(),
        "hosts": jax.process_count(),
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "system": platform.platform(),
    }
