"""Start-up decisions, as functions of the environment. Nothing here starts a runtime."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

from easydel_like import UserError
from easydel_like.models.execution import Execution
from easydel_like.planning.slices import slice_devices
from easydel_like.runtime import hosts, libtpu
from easydel_like.runtime.chips import chip_of
from easydel_like.runtime.cluster import Cluster, cluster_to_join

POD = {"TPU_WORKER_HOSTNAMES": "a,b,c,d"}
COORDINATOR = {"JAX_COORDINATOR_ADDRESS": "a:1234"}
NUMBERED = COORDINATOR | {"JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "3"}
ONE_WORKER = {"TPU_PROCESS_BOUNDS": "1,1,1"}
ALONE = None
FOUND_BY_JAX = Cluster()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, FOUND_BY_JAX),
        (POD, FOUND_BY_JAX),
        ({"TPU_SKIP_MDS_QUERY": ""}, ALONE),
        (ONE_WORKER, ALONE),
        (ONE_WORKER | POD, ALONE),
        (ONE_WORKER | POD | COORDINATOR, ALONE),
        ({"TPU_HOST_BOUNDS": "1,1,1"}, ALONE),
        ({"TPU_HOST_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "2,2,1"}, FOUND_BY_JAX),
        (ONE_WORKER | {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, FOUND_BY_JAX),
        ({"TPU_PROCESS_ADDRESSES": "local"}, ALONE),
        ({"TPU_PROCESS_ADDRESSES": "local"} | POD, ALONE),
        ({"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_SKIP_MDS_QUERY": "1"}, FOUND_BY_JAX),
        ({"TPU_PROCESS_ADDRESSES": "a:1,a:2", "TPU_WORKER_HOSTNAMES": "a"}, FOUND_BY_JAX),
        (COORDINATOR, Cluster("a:1234")),
        (NUMBERED | ONE_WORKER, Cluster("a:1234", 4, 3, "deactivate")),
    ],
)
def test_a_tpu_host_joins_only_hosts_that_will_come(environment, expected):
    assert cluster_to_join(environment, may_use_tpu=True, has_tpu=True) == expected


@pytest.mark.parametrize(
    ("environment", "expected"), [(POD, ALONE), (COORDINATOR, Cluster("a:1234"))]
)
def test_on_the_cpu_only_jaxs_own_variables_count(environment, expected):
    assert cluster_to_join(environment, may_use_tpu=False, has_tpu=True) == expected


@pytest.mark.parametrize(
    "environment",
    [
        {"JAX_COORDINATOR_ADDRESS": "a"},
        {"JAX_PROCESS_ID": "0"},
        NUMBERED | {"JAX_COORDINATOR_ADDRESS": "a"},
        NUMBERED | {"JAX_PROCESS_ID": "4"},
    ],
)
def test_a_malformed_cluster_is_refused(environment):
    with pytest.raises(UserError, match="HOST:PORT"):
        cluster_to_join(environment, may_use_tpu=True, has_tpu=False)


def chip_named(kind):
    return chip_of(SimpleNamespace(devices=np.array([SimpleNamespace(device_kind=kind)])))


def on_device(kind, cores=1):
    device = AbstractDevice(kind, cores, "tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("dp",), abstract_device=device))


TWO_NAMES = [("TPU v5 lite", "TPU v5e"), ("TPU v5", "TPU v5p"), ("TPU v6 lite", "TPU v6e")]
ONE_NAME = ["TPU v2", "TPU v3", "TPU v4 lite", "TPU v4", "TPU7", "TPU7x", "TPU8i"]


@pytest.mark.parametrize("kind", [*ONE_NAME, *(kind for pair in TWO_NAMES for kind in pair)])
def test_each_chips_figures_are_close_to_jaxs(kind):
    cores = 2 if kind in ("TPU v4", "TPU v5", "TPU v5p") else 1
    with on_device(kind, cores):
        core = pltpu.get_tpu_info()
    chip = chip_named(kind)
    assert chip.peak_flops == pytest.approx(cores * core.bf16_ops_per_second, rel=0.15)
    if chip.hbm_bytes:
        assert 0.85 < chip.hbm_bytes / (cores * core.hbm_capacity_bytes) <= 1


@pytest.mark.parametrize(("old", "new"), TWO_NAMES)
def test_both_names_of_a_chip_get_the_same_kernels_and_flags(old, new):
    def choices(kind):
        with on_device(kind):
            return chip_named(kind), Execution().pallas, Execution().pallas_loss

    assert choices(old) == choices(new)


@pytest.fixture
def install(monkeypatch):
    """Pretends that JAX 0.10.2 and the given distributions are installed."""
    versions = {"jax": "0.10.2"}
    not_found = libtpu.metadata.PackageNotFoundError

    def version(name):
        if name not in versions:
            raise not_found(name)
        return versions[name]

    requirements = ["numpy>=2.0", 'libtpu==0.0.42.*; extra == "tpu"']
    packages = SimpleNamespace(
        version=version, requires=lambda _: requirements, PackageNotFoundError=not_found
    )
    monkeypatch.setattr(libtpu, "metadata", packages)
    libtpu.warn_of_old_libtpu.cache_clear()
    yield versions.update
    libtpu.warn_of_old_libtpu.cache_clear()


@pytest.mark.parametrize(
    ("installed", "warnings"),
    [
        ({"libtpu": "0.0.9"}, 1),
        ({"libtpu-nightly": "0.1.dev20240521"}, 1),
        ({"libtpu": "0.0.42.1", "libtpu-nightly": "0.1.dev20241010"}, 0),
        ({"libtpu": "0.0.43.dev20260701"}, 0),
        ({}, 0),
    ],
)
def test_a_tpu_run_says_once_that_libtpu_is_too_old(
    install, installed, warnings, monkeypatch, messages
):
    install(installed)
    monkeypatch.setattr(hosts, "_may_use_tpu", lambda: True)
    monkeypatch.setattr(hosts, "_has_tpu", lambda: True)
    monkeypatch.setattr(hosts, "join_hosts", lambda: None)
    hosts.start_runtime()
    hosts.start_runtime()
    assert messages.text.count("pip install 'jax[tpu]==0.10.2'") == warnings


def test_plan_says_that_libtpu_is_too_old_before_it_loads_it(install, monkeypatch, messages):
    def load(*_, **__):
        assert (
            "libtpu 0.0.9 is too old for JAX 0.10.2, which asks for libtpu 0.0.42" in messages.text
        )
        return SimpleNamespace(devices=["a device"])

    install({"libtpu": "0.0.9"})
    monkeypatch.setattr("importlib.util.find_spec", lambda _: True)
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", load)
    assert slice_devices.__wrapped__("v4-8") == ["a device"]
