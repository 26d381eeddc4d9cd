"""Whether the installed libtpu, the TPU's compiler and runtime, suits the installed JAX."""

from functools import cache
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from easydel_like.console import log


@cache
def warn_of_old_libtpu() -> None:
    """Warns, once, if libtpu is older than the one that `jax[tpu]` asks for.

    It is no error, because JAX accepts a libtpu that is a few weeks older.
    """
    wanted = _wanted_version()
    installed = _installed_version("libtpu")
    if wanted is None or (installed and Version(installed.base_version) >= wanted):
        return
    if installed:
        found = f"libtpu {installed}"
    elif nightly := _installed_version("libtpu-nightly"):  # its name on old TPU images
        found = f"libtpu-nightly {nightly}"
    else:
        return
    jax_version = metadata.version("jax")
    log.warning(
        f"{found} is too old for JAX {jax_version}, which asks for libtpu {wanted}. The TPU may "
        f"not start, and kernels may not compile. Run: pip install 'jax[tpu]=={jax_version}'"
    )


def _installed_version(distribution: str) -> Version | None:
    try:
        return Version(metadata.version(distribution))
    except metadata.PackageNotFoundError:
        return None


def _wanted_version() -> Version | None:
    """Returns the lowest libtpu that JAX's own requirements allow."""
    requirements = map(Requirement, metadata.requires("jax") or ())
    bounds = [
        Version(bound.version.removesuffix(".*"))
        for requirement in requirements
        if requirement.name == "libtpu"
        for bound in requirement.specifier
        if bound.operator in ("==", ">=", "~=")
    ]
    return min(bounds, default=None)
