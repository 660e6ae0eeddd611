"""Selects the features of earlier signals that explain the residuals of the regression."""

from collections.abc import Sequence
from typing import NamedTuple

from ..common.base import Model
from .scores import HISTORY_LENGTH
from .tensors import Tensor, to_floats, torch

MAX_CONTEXT_FEATURES = 4
_MIN_FIRST_Z_SCORE = 4.2
"""In standard deviations. Thousands of candidates are tested, so a lower value admits false positives."""
_MIN_NEXT_Z_SCORE = 3.8
_MIN_OCCURRENCES = 5
_AGE_BUCKETS_S = [1.06**power for power in range(196)]  # up to a day


class PriorSignal(NamedTuple):
    """An earlier signal, relative to the one that is scored."""

    features: tuple[str, ...]
    lag: int
    """1 for the immediately preceding signal."""
    age_s: float


class ContextFeature(Model):
    """A feature of an earlier signal, and the range in which it is most predictive."""

    feature: str
    max_lag: int = HISTORY_LENGTH
    max_age_s: float | None = None

    def matches_signal(self, prior: PriorSignal) -> bool:
        in_range = prior.lag <= self.max_lag and (self.max_age_s is None or prior.age_s <= self.max_age_s)
        return in_range and self.feature in prior.features


def select_context_features(histories: list[Sequence[PriorSignal]], errors: Tensor) -> list[ContextFeature]:
    """Run a score test of each feature and range against `errors`, and repeat it on the residuals."""
    # For each history, the index of the last signal that has each feature.
    nearest = [{name: index for index, item in enumerate(row) for name in item.features} for row in histories]
    features = list(dict.fromkeys(feature for row in nearest for feature in row))
    if not features:
        return []
    column_of = {feature: index for index, feature in enumerate(features)}
    columns = torch.tensor([column_of[feature] for row in nearest for feature in row])
    rows = torch.repeat_interleave(torch.tensor([len(row) for row in nearest]))
    starts = torch.tensor([0, *map(len, histories)]).cumsum(0)
    indices = starts[rows] + torch.tensor([index for row in nearest for index in row.values()])

    common = torch.bincount(columns) >= _MIN_OCCURRENCES
    features = [feature for feature, is_common in zip(features, to_floats(common), strict=True) if is_common]
    if not features:
        return []
    keep_mask = common[columns]
    columns, rows, indices = (common.cumsum(0) - 1)[columns[keep_mask]], rows[keep_mask], indices[keep_mask]
    lags = torch.tensor([prior.lag - 1 for history in histories for prior in history])[indices]
    ages_s = torch.tensor([prior.age_s for history in histories for prior in history])
    ages = torch.bucketize(ages_s, torch.tensor(_AGE_BUCKETS_S))[indices]

    selected: list[ContextFeature] = []
    while len(selected) < MAX_CONTEXT_FEATURES:
        by_count = _compute_z_scores(columns, lags, rows, errors, (len(features), HISTORY_LENGTH))
        by_time = _compute_z_scores(columns, ages, rows, errors, (len(features), len(_AGE_BUCKETS_S) + 1))
        z_scores = torch.cat([by_count, by_time[:, :-1]], 1)
        if z_scores.max() < (_MIN_NEXT_Z_SCORE if selected else _MIN_FIRST_Z_SCORE):
            break
        column = int(z_scores.amax(1).argmax())
        # Ranges that match the same labeled rows have equal z-scores. Select the median range.
        tied = (z_scores[column] >= z_scores.max() - 1e-4).nonzero().flatten()
        cutoff = int(tied[len(tied) // 2])
        if cutoff < HISTORY_LENGTH:
            selected.append(ContextFeature(feature=features[column], max_lag=cutoff + 1))
            in_range = lags <= cutoff
        else:
            bucket = cutoff - HISTORY_LENGTH
            selected.append(ContextFeature(feature=features[column], max_age_s=_AGE_BUCKETS_S[bucket]))
            in_range = ages <= bucket
        has_context = torch.zeros(len(histories), dtype=torch.long)
        has_context[rows[in_range & (columns == column)]] = 1
        errors = _compute_residuals(errors, has_context)
    return selected


def _compute_z_scores(
    columns: Tensor, distances: Tensor, rows: Tensor, errors: Tensor, shape: tuple[int, int]
) -> Tensor:
    """Return, for each feature and range, the z-score of the summed `errors` of the matching rows."""
    cells = columns * shape[1] + distances

    def sum_cumulative(values: Tensor) -> Tensor:
        return torch.zeros(shape[0] * shape[1]).scatter_add_(0, cells, values[rows]).view(shape).cumsum(1)

    share = sum_cumulative(errors.abs()) / (errors.abs().sum() + 1e-9)
    squared_sum = sum_cumulative(errors**2)
    variance = squared_sum * (1 - share) ** 2 + ((errors @ errors) - squared_sum).clamp(min=0) * share**2
    return (sum_cumulative(errors) - share * errors.sum()).abs() / (variance + 0.1).sqrt()


def _compute_residuals(errors: Tensor, has_context: Tensor) -> Tensor:
    """Remove the mean error of the rows with the context feature, and that of the rows without it."""
    net = torch.zeros(2).scatter_add_(0, has_context, errors)
    gross = torch.zeros(2).scatter_add_(0, has_context, errors.abs())
    return errors - errors.abs() * (net / (gross + 1e-9))[has_context]
