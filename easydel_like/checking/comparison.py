"""Runs a kernel beside its reference, forward and backward, and judges the difference."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from easydel_core.errors import UserError
from easydel_core.mesh import constrain
from easydel_core.precision import precision_for
from easydel_like.checking.cases import Case, uniform
from easydel_like.checking.outcome import Outcome, timed

Results = dict[str, jax.Array]


class Error(NamedTuple):
    """The norm of a difference from the reference, relative to the reference's."""

    overall: float
    worst: float  # of one vector along the last axis, so that a few wrong rows are not diluted


# By the dtype of the result. docs/guides/check.md gives the reasons.
FLOAT32_TOLERANCE = Error(overall=2e-3, worst=2e-2)
BFLOAT16_TOLERANCE = Error(overall=3e-2, worst=2.5e-1)

# For the inputs and the references, which run once. At its usual effort the TPU compiler spends
# minutes on large float32 matmuls. A kernel is compiled as it is in training, without this.
QUICK_COMPILE = {"exec_time_optimization_effort": -1.0}


def compare(case: Case) -> Outcome:
    """Every host must call this together, and each gets the same verdict."""
    try:
        with jax.set_mesh(case.mesh):
            inputs = jax.jit(partial(make_inputs, case), compiler_options=QUICK_COMPILE)()
            lowered = jax.jit(partial(run_kernel, case)).lower(*inputs)
            compiled, compile_seconds = timed(lowered.compile)
            got = jax.block_until_ready(compiled(*inputs))
            _, run_seconds = timed(compiled, *inputs)
            measure = jax.jit(
                partial(measure_errors, case),
                out_shardings=PartitionSpec(),
                compiler_options=QUICK_COMPILE,
            )
            errors = jax.device_get(measure(got, *inputs))
    except UserError:
        raise
    except Exception as error:  # Pallas, Mosaic and XLA each raise kinds of their own
        return Outcome.of_exception(str(case), error)
    problems = [_problem(name, error, got[name].dtype) for name, error in errors.items()]
    largest = max(error.overall for error in errors.values())
    return Outcome(
        name=str(case),
        status="failed" if any(problems) else "ok",
        detail="; ".join(filter(None, problems)) or f"largest error {largest:.1e}",
        seconds={
            "compile": compile_seconds,
            "forward and backward" if case.has_gradient else "forward": run_seconds,
        },
        errors={name: _for_json(error) for name, error in errors.items()},
    )


def make_inputs(case: Case) -> tuple[Any, list[jax.Array]]:
    """The constants and the operands, made in their shards."""
    operands = []
    for number, operand in enumerate(case.operands.values()):
        values = operand.std * math.sqrt(12) * (uniform(100 + number, operand.shape) - 0.5)
        operands.append(constrain(values.astype(case.dtype), operand.axes))
    return case.constants(), operands


def run_kernel(case: Case, constants: Any, operands: list[jax.Array]) -> Results:
    with precision_for(case.dtype):  # as in the train step
        return _with_gradients(case, partial(case.kernel, constants), operands)


def measure_errors(
    case: Case,
    got: Results,
    constants: Any,
    operands: list[jax.Array],
) -> dict[str, Error]:
    """The reference starts from the same rounded operands, and works in float32 from there."""
    operands = [operand.astype(jnp.float32) for operand in operands]
    with precision_for(jnp.float32):
        expected = _with_gradients(case, partial(case.reference, constants), operands)
    return {name: _error(got[name], expected[name]) for name in expected}


def _with_gradients(case: Case, function: Callable[..., Results], operands: list[Any]) -> Results:
    # A kernel that keeps nothing for a backward pass may be another program, so both are run.
    results = function(*operands)
    if not case.has_gradient:
        return results
    output, pullback = jax.vjp(lambda *operands: function(*operands)["output"], *operands)
    # These four values are exact in every dtype, so both sides get the same cotangent.
    cotangent = jnp.floor(4 * uniform(0, output.shape)) - 1.5
    gradients = pullback(cotangent.astype(output.dtype))
    names = [f"gradient of {name}" for name in case.operands]
    return results | dict(zip(names, gradients, strict=True))


def _error(got: jax.Array, expected: jax.Array) -> Any:
    difference = jnp.square(jnp.atleast_1d(got.astype(jnp.float32) - expected)).sum(-1)
    size = jnp.square(jnp.atleast_1d(expected)).sum(-1)
    # A vector that should be near zero is judged against the typical one.
    worst = (difference / (size + size.mean())).max()
    overall: Any = jnp.sqrt(difference.sum() / size.sum())
    return Error(overall, jnp.sqrt(worst))  # type: ignore[arg-type]


def _problem(name: str, error: Error, dtype: jnp.dtype) -> str | None:
    allowed = FLOAT32_TOLERANCE if dtype == jnp.float32 else BFLOAT16_TOLERANCE
    if not math.isfinite(error.overall):
        return f"{name}: not finite"
    if error.overall > allowed.overall:
        return f"{name}: off by {error.overall:.1e}, over the limit of {allowed.overall:.1e}"
    if error.worst > allowed.worst:
        return f"{name}: a row is off by {error.worst:.1e}, over the limit of {allowed.worst:.1e}"
    return None


def _for_json(error: Error) -> dict[str, float | None]:
    values = error._asdict().items()
    return {name: float(value) if math.isfinite(value) else None for name, value in values}
