"""Logistic regression with balanced classes, and a prior that favours a few strong features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from .tensors import Tensor, binary_cross_entropy_with_logits, torch

BIAS_FEATURE = "the base rate of your labels"

_MIN_VARIANCE = 0.5
_PREDICTIVE_VARIANCE = 12
_BIAS_VARIANCE = 4
_METADATA_VARIANCE_SCALE = 0.03
"""Signals arrive in bursts, so the hour or the size often correlates with the labels by chance."""
_NEWTON_STEPS = 15
_CONJUGATE_STEPS = 12


@dataclass(frozen=True)
class FeatureRow:
    content: tuple[str, ...]
    metadata: tuple[str, ...]


class DesignMatrix:
    """Labelled rows as a sparse binary matrix."""

    def __init__(self, rows: Sequence[FeatureRow], labels: Sequence[bool]) -> None:
        shared = dict.fromkeys([BIAS_FEATURE, *(feature for row in rows for feature in row.metadata)])
        self.features = list(shared | dict.fromkeys(feature for row in rows for feature in row.content))
        column_of = {feature: index for index, feature in enumerate(self.features)}
        cells = [(BIAS_FEATURE, *row.metadata, *row.content) for row in rows]
        self._shared_count = len(shared)
        self._columns = torch.tensor([column_of[feature] for cell in cells for feature in cell])
        self._rows = torch.repeat_interleave(torch.tensor([len(cell) for cell in cells]))
        self.labels = torch.tensor(labels, dtype=torch.float32)
        useful = self.labels.mean()
        share = torch.where(self.labels > 0, useful, 1 - useful)
        self._has_both_classes = len(set(labels)) == 2
        # With a single class, add weight, or one noise label would barely change an identical signal's score.
        self._class_weights = 0.5 / share if self._has_both_classes else 3 * share
        # Unlike rare useful labels, rare noise labels are not upweighted: they would suppress new signals.
        self.sample_weights = torch.ones_like(share) if 0.5 < useful < 1 else self._class_weights

    def sum_by_row(self, feature_values: Tensor) -> Tensor:
        values = feature_values.index_select(0, self._columns)
        return torch.zeros(len(self.labels)).scatter_add_(0, self._rows, values)

    def sum_by_feature(self, row_values: Tensor) -> Tensor:
        values = row_values.index_select(0, self._rows)
        return torch.zeros(len(self.features)).scatter_add_(0, self._columns, values)

    def count_features(self) -> Tensor:
        return self.sum_by_feature(torch.ones_like(self.labels))

    def compute_variances(self) -> Tensor:
        """Return each weight's prior variance, which is larger if its feature separates the classes."""
        variances = torch.full((len(self.features),), _MIN_VARIANCE)
        if self._has_both_classes:
            useful = self.sum_by_feature(self._class_weights * self.labels) / len(self.labels)
            noise = self.sum_by_feature(self._class_weights * (1 - self.labels)) / len(self.labels)
            frequency, counts = useful + noise, self.count_features()
            correlation = (useful - noise).abs() / (frequency * (1 - frequency) + 1e-3).sqrt()
            variances += _PREDICTIVE_VARIANCE * correlation * counts / (counts + 1)
            variances *= counts < len(self.labels)  # a feature of every row is uninformative
        variances[: self._shared_count] *= _METADATA_VARIANCE_SCALE
        variances[0] = _BIAS_VARIANCE if self._has_both_classes else _MIN_VARIANCE
        return variances

    def fit_weights(self, offsets: Tensor, variances: Tensor) -> Tensor:
        """Return the MAP weights, by Newton's method. `offsets` are the rows' fixed log-odds."""
        scale = variances.sqrt()

        def compute_loss(weights: Tensor) -> float:
            logits = offsets + self.sum_by_row(scale * weights)
            errors = binary_cross_entropy_with_logits(
                logits, self.labels, self.sample_weights, reduction="sum"
            )
            return float(errors + weights @ weights / 2)

        def apply_hessian(curvature: Tensor, vector: Tensor) -> Tensor:
            return scale * self.sum_by_feature(curvature * self.sum_by_row(scale * vector)) + vector

        weights = torch.zeros_like(scale)
        best_loss = compute_loss(weights)
        for _ in range(_NEWTON_STEPS):
            probability = torch.sigmoid(offsets + self.sum_by_row(scale * weights))
            errors = self.sample_weights * (probability - self.labels)
            gradient = scale * self.sum_by_feature(errors) + weights
            curvature = self.sample_weights * probability * (1 - probability)
            step = _compute_newton_step(partial(apply_hessian, curvature), gradient)
            if gradient @ step < 1e-2:
                break
            for step_size in (1, 0.5, 0.2, 0.05, 0.01):
                if (new_loss := compute_loss(weights - step_size * step)) < best_loss:
                    weights, best_loss = weights - step_size * step, new_loss
                    break
        return scale * weights


def _compute_newton_step(multiply: Callable[[Tensor], Tensor], target: Tensor) -> Tensor:
    """Solve `multiply(x) == target` approximately, by conjugate gradients."""
    solution, residual, direction = torch.zeros_like(target), target, target
    norm = initial_norm = float(residual @ residual)
    for _ in range(_CONJUGATE_STEPS):
        if norm <= initial_norm * 1e-3:
            break
        product = multiply(direction)
        step_size = norm / float(direction @ product)
        solution, residual = solution.add(direction, alpha=step_size), residual.sub(product, alpha=step_size)
        norm, previous_norm = float(residual @ residual), norm
        direction = residual.add(direction, alpha=norm / previous_norm)
    return solution
