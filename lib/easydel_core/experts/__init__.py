"""A dropless mixture of experts that does only the routed work.

It has four steps. *Route* chooses each token's experts. *Dispatch* makes a row for each choice, and
sorts the rows by expert. *Compute* applies each expert to its rows, with the router's weights.
*Combine* adds up each token's rows.

    routing    route
    slots      the gathers behind dispatch and combine
    rows       compute
    exchange   dispatch and combine between devices, which is expert parallelism
    mixing     all of it on a mesh
"""

from easydel_core.experts.mixing import INWARD, OUTWARD, ExpertWeight, mix_experts, run_experts
from easydel_core.experts.routing import (
    RouterLoad,
    Routing,
    route,
    top_experts,
    weigh,
    within_best_groups,
)
from easydel_core.experts.rows import ExpertRows, Matrices, gated_experts, plain_experts

__all__ = [
    "INWARD",
    "OUTWARD",
    "ExpertRows",
    "ExpertWeight",
    "Matrices",
    "RouterLoad",
    "Routing",
    "gated_experts",
    "mix_experts",
    "plain_experts",
    "route",
    "run_experts",
    "top_experts",
    "weigh",
    "within_best_groups",
]
