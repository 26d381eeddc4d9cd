"""Traces programs for a TPU's mesh, with no TPU and no libtpu."""

import jax
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding

from easydel_like.config import RunConfig
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.plan import step_of

V4 = AbstractDevice("TPU v4", 2, "tpu")
V5E = AbstractDevice("TPU v5 lite", 1, "tpu")


def job_of(model, **keys):
    config = RunConfig(**{"base_model": "unread", "sequence_len": 256, "bf16": True} | keys)
    return job_maker(config, model=model)(config)


def mesh_of(device, job):
    return AbstractMesh(job.mesh.axis_sizes, job.mesh.axis_names, abstract_device=device)


def traced(device, job, function, placed, *on_host):
    mesh = mesh_of(device, job)
    placed = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, x.sharding.spec)), placed)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(function).trace(*placed, *on_host)


def traced_step(device, job):
    step = step_of(job)
    return traced(device, job, step.train_step, step.abstract_inputs)
