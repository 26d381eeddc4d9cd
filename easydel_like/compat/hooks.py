"""Refusing a script's changes to the parts of a trainer that do not exist here.

The original trainers call their own methods and read their own attributes, so a script can
override or assign them. Ours run one compiled step, and would ignore the change.
"""

from collections.abc import Mapping

from easydel_like.config.refusals import Refusals


def hooks_with(remedy: str, names: str) -> dict[str, str]:
    """Returns a table that gives each of the space-separated names the same remedy."""
    return dict.fromkeys(names.split(), remedy)


def is_overridden(owner: object, method: str, base: type) -> bool:
    """Returns whether a subclass or an assignment has replaced one of `base`'s methods."""
    return method in vars(owner) or getattr(type(owner), method) is not getattr(base, method)


def refuse_hooks(
    owner: object, remedies: Mapping[str, str], given: Mapping[str, object] = {}
) -> None:
    """Refuses each of the names that a subclass defines or that a script has assigned.

    Args:
      owner: A trainer, or its arguments.
      remedies: What to do instead, by the name of the method or attribute.
      given: What the constructor received. An attribute that holds just that changes nothing.
    """
    refusals = Refusals()
    for name, remedy in remedies.items():
        value = getattr(owner, name, None)
        if value is not None and value is not given.get(name):
            refusals.add(
                f"{type(owner).__name__}.{name} is overridden or assigned, but training would "
                f"not use it. {remedy}"
            )
    refusals.raise_all()
