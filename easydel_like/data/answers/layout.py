"""What each method's examples are made of. `plan` needs this without any data."""

from easydel_like.config.objectives import Method
from easydel_like.data.groups import GroupLayout

# The names of the examples' numbers.
LABEL = "label"  # 1 for a desirable answer, and 0 for an undesirable one
MARGIN = "margin"
PROMPT_LENGTH = "prompt_length"  # the tokens before the chosen answer
CHOSEN_POSITION = "chosen_position"  # of the token at which a reward model's score is read
REJECTED_POSITION = "rejected_position"

LAYOUTS: dict[Method, GroupLayout] = {
    "dpo": GroupLayout(2, ()),
    "cpo": GroupLayout(2, ()),
    "orpo": GroupLayout(2, (PROMPT_LENGTH,)),
    "kto": GroupLayout(1, (LABEL,)),
    "reward": GroupLayout(2, (CHOSEN_POSITION, MARGIN, REJECTED_POSITION)),
}
ONE_SEQUENCE = GroupLayout(1, ())


def layout_of(method: Method) -> GroupLayout:
    return LAYOUTS.get(method, ONE_SEQUENCE)
