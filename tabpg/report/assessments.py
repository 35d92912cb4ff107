"""What plots and sentences read from a comparison's rows: exact figures, or else sampled ones."""

import math
from collections.abc import Sequence

import numpy as np

from tabpg.exact_moments.figures import norm
from tabpg.studies.assessment import Assessment

Rows = Sequence[Assessment]


def has_yardstick(rows: Rows) -> bool:
    """Whether errors can be shares of the target, which is so unless one is 0."""
    return all(row.error is not None for row in rows)


def bias_share(row: Assessment) -> float | None:
    """Exact where that is known, and otherwise that of the limit or else the sample's error."""
    if row.error is not None and row.judged_by_limit:
        return norm(np.asarray(row.limit) - row.target) / norm(row.target)
    return row.error if row.moments is None else row.relative_bias


def bias_norm(row: Assessment) -> float:
    """That of the exact bias, or else of the sample's error. It is nan if rounding hides it."""
    if row.hidden_by_rounding and row.verdict == "inconclusive":
        return math.nan
    if row.bias is None:
        return norm(row.mean - row.target)
    return norm(row.bias) if row.verdict == "biased" else 0.0


def undersampled(row: Assessment) -> bool:
    """Whether the sample missed the rare events, and no exact variance stands in for it."""
    return math.isnan(row.episodes_needed) and not row.hidden_by_rounding


def total_variance(row: Assessment) -> float:
    """Exact where that is known, and nan where the sample's cannot be believed."""
    if math.isnan(row.episodes_needed) and row.exact_variance is None:
        return math.nan
    return row.total_variance if row.exact_total_variance is None else row.exact_total_variance
