"""The keys of tools and environments."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from easydel_like.config.online import Function
from easydel_like.config.section import MOST_TOKENS, Fixed, Section, Tokens

if TYPE_CHECKING:
    from easydel_like.config.schema import RunConfig

CODE_KEYS = ("tools", "environment_factory", "rollout_func")


class ToolKeys(Section):
    """Tools and environments"""

    tools: list[Function] = []
    """Functions that the model may call, as `module.function` or from Python. They serve the
    rollouts, and the tasks with written answers. Axolotl's `trl:` block may hold these keys."""
    environment_factory: dict[str, Function] | Function | None = None
    """What makes a rollout's environment, whose public methods are tools too. With several by name,
    a row's `environment` column chooses."""
    rollout_func: Function | None = None
    """A function of `(prompts, trainer)` that draws the rollouts itself."""
    max_tool_calling_iterations: Fixed[Annotated[int, Field(ge=0, le=MOST_TOKENS)] | None] = None
    """The most rounds of calls in a rollout. Unset, only its length limits them."""
    max_observation_length: Fixed[Tokens] = 512
    """The most tokens by which an environment's `reset`, or `rollout_func`, lengthens a prompt."""
    tool_timeout: Annotated[float, Field(gt=0, le=10**6)] = 60
    """The seconds after which a call gives the model an error."""
    max_concurrent_tool_calls: Annotated[int, Field(ge=1, le=4096)] = 32
    """The calls that a host runs at once. Set 1 for tools that are not thread-safe."""

    @property
    def has_tools(self) -> bool:
        """Whether the model may call anything."""
        return bool(self.tools or self.environment_factory)

    @property
    def has_own_prompts(self) -> bool:
        """Whether the rollouts of one group may start from different prompts."""
        return bool(self.environment_factory or self.rollout_func)


def tool_faults(config: "RunConfig") -> Iterator[str]:
    """Yields a message for each rule between these keys that is broken."""
    has_written_task = not all(task.is_multiple_choice for task in config.eval_tasks)
    for key in CODE_KEYS:
        serves_a_task = key == "tools" and has_written_task
        if getattr(config, key) and not config.reads_prompts and not serves_a_task:
            yield f"{key} is for runs that answer prompts. Set rl to grpo or rloo, or remove it."
    if config.rollout_func and (config.tools or config.environment_factory):
        yield "rollout_func draws the rollouts itself. Remove tools and environment_factory."
