"""`last_match` compares numbers by value."""

import pytest

from easydel_like.config import TaskSpec
from easydel_like.evaluation.matching import is_right


@pytest.mark.parametrize(
    ("answer", "right", "expected"),
    [
        (r"It is \frac{3}{2}", r"\frac{1}{2}", False),
        (r"So $\boxed{\dfrac{2}{4}}$.", "0.5", True),
        ("First 7, then 1/2.", r"\frac12", True),
        ("It is 3/2", "2", False),
        (r"-\frac{1}{2}", ".5", False),
        (r"1\frac{1}{2}", "1.5", True),
        ("It costs $1{,}000.", "#### 1,000", True),
        (r"10\,000 or so", "10000.0", True),
        ("It is −3", "-3", True),
        ("It is 18.", "81", False),
        ("1,2345", "2345", True),
        ("No idea", "0", False),
    ],
)
def test_the_last_number_is_compared_by_value(answer, right, expected):
    assert is_right(TaskSpec(path="any", metric="last_match"), answer, right) is expected


@pytest.mark.parametrize(
    ("found", "right", "expected"), [(r"2\sqrt{2}", r"\sqrt{8}", True), ("ab", "ba", False)]
)
def test_a_patterns_match_is_mathematics_only_if_it_has_digits(found, right, expected):
    assert is_right(TaskSpec(path="any", pattern="<(.*)>"), f"<{found}>", right) is expected
