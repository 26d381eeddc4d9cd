"""Counts the work in a step that is traced for a TPU, which needs no libtpu."""

import math
from typing import NamedTuple

from jax.extend.core import jaxprs_in_params


class Work(NamedTuple):
    """What all devices do together. A conditional counts as its costliest branch."""

    flops: float = 0  # of XLA's matmuls, and not of Pallas kernels
    saved_bytes: float = 0  # that the loop over the layers keeps for the backward pass


def work_in(jaxpr, layers):
    each = [_work_of(equation, layers) for equation in jaxpr.eqns]
    return Work(*map(sum, zip(Work(), *each, strict=True)))


def _work_of(equation, layers):
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (summed, _), _ = params["dimension_numbers"]
        depth = math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        return Work(flops=2 * depth * equation.outvars[0].aval.size)
    if name == "pallas_call":
        return Work()
    inner = max((work_in(body, layers) for body in jaxprs_in_params(params)), default=Work())
    if name == "shard_map":
        return Work(*(params["mesh"].size * figure for figure in inner))
    if name == "scan":
        is_forward = params["length"] == layers and not params["reverse"]
        stacks = [x.aval for x in equation.outvars if is_forward and x.aval.shape[:1] == (layers,)]
        saved = sum(stack.size * stack.dtype.itemsize for stack in stacks)
        return Work(params["length"] * inner.flops, inner.saved_bytes + saved)
    assert name != "while" or not inner.flops, "a loop of unknown length has matmuls"
    return inner
