"""The LSTM, which maps the context features of recent signals to additional log-odds."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from ..common.base import Model
from .context_features import ContextFeature, PriorSignal
from .scores import HISTORY_LENGTH
from .tensors import Tensor, binary_cross_entropy_with_logits, to_floats, torch

_SEED = 0
_HIDDEN_SIZE = 8
_EPOCHS = 40
_LEARNING_RATE = 0.08
_WEIGHT_DECAY = 0.02
_L1_PENALTY = 0.02
"""Keeps a context feature from changing the scores of unrelated signals."""


class SequenceInput(NamedTuple):
    """A signal's features, and the preceding signals, oldest first."""

    features: tuple[str, ...]
    history: Sequence[PriorSignal]


class TrainedLstm(Model):
    context_features: tuple[ContextFeature, ...]
    target_features: tuple[str, ...]
    """Features of the scored signal itself, since a context feature may apply only to some signals."""
    weights: tuple[float, ...] = ()

    def fit_weights(self, sequences: Sequence[SequenceInput], offsets: Tensor, labels: Tensor) -> Self:
        """Return a copy trained with Adam, implemented here because `torch.optim` takes seconds to import."""
        network = _Network(len(self.target_features), len(self.context_features))
        inputs = self._build_inputs(sequences)
        with_context = torch.tensor([bool(self._find_nearest_context(sequence)) for sequence in sequences])
        targets, steps = inputs[0, :, : len(self.target_features)], inputs[:, with_context]
        parameters = list(network.parameters())
        weights = torch.nn.utils.parameters_to_vector(parameters).detach()
        mean, mean_square = torch.zeros_like(weights), torch.zeros_like(weights)
        for epoch in range(1, _EPOCHS + 1):
            logits = torch.zeros(len(sequences)).masked_scatter(with_context, network(steps))
            log_odds = offsets + network.compute_baseline(targets) + logits
            loss = binary_cross_entropy_with_logits(log_odds, labels)
            loss = loss + _L1_PENALTY * logits.abs().mean()
            gradient = torch.cat([tensor.flatten() for tensor in torch.autograd.grad(loss, parameters)])
            mean, mean_square = mean.lerp(gradient, 0.2), mean_square.lerp(gradient**2, 0.05)
            step = mean / (1 - 0.8**epoch) / ((mean_square / (1 - 0.95**epoch)).sqrt() + 1e-4)
            weights = weights - _LEARNING_RATE * (step + _WEIGHT_DECAY * weights)
            torch.nn.utils.vector_to_parameters(weights, parameters)
        return self.model_copy(update={"weights": tuple(to_floats(weights))})

    def compute_effects(self, sequences: Sequence[SequenceInput]) -> list[tuple[str, float]]:
        """Return each sequence's reason and additional log-odds, which are 0 without a context feature."""
        effects = [("", 0.0)] * len(sequences)
        nearest = map(self._find_nearest_context, sequences)
        with_context = {index: context for index, context in enumerate(nearest) if context}
        if not with_context:
            return effects
        network = _Network(len(self.target_features), len(self.context_features))
        torch.nn.utils.vector_to_parameters(torch.tensor(self.weights), network.parameters())
        with torch.no_grad():
            logits = to_floats(network(self._build_inputs([sequences[index] for index in with_context])))
        for (index, context), logit in zip(with_context.items(), logits, strict=True):
            effects[index] = (_format_context_reason(context.feature), logit)
        return effects

    def _find_nearest_context(self, sequence: SequenceInput) -> ContextFeature | None:
        for prior in reversed(sequence.history):
            for context in self.context_features:
                if context.matches_signal(prior):
                    return context
        return None

    def _build_inputs(self, sequences: Sequence[SequenceInput]) -> Tensor:
        """Return a (step, sequence, value) tensor: target features, context features and the step's age."""
        target_count = len(self.target_features)
        width = target_count + len(self.context_features) + 1
        cells: dict[int, float] = {}
        for row, sequence in enumerate(sequences):
            for prior in sequence.history:
                step = ((HISTORY_LENGTH - prior.lag) * len(sequences) + row) * width
                for index, context in enumerate(self.context_features):
                    if context.matches_signal(prior):
                        cells[step + target_count + index] = 2.0
                        cells[step + width - 1] = math.log1p(prior.age_s) / 10
        inputs = torch.zeros(HISTORY_LENGTH, len(sequences), width)
        inputs.view(-1)[torch.tensor(list(cells), dtype=torch.long)] = torch.tensor(list(cells.values()))
        targets = [[float(name in item.features) for name in self.target_features] for item in sequences]
        inputs[:, :, :target_count] = torch.tensor(targets)
        return inputs


class _Network(torch.nn.Module):
    def __init__(self, target_count: int, context_count: int) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(target_count + context_count + 1, _HIDDEN_SIZE)
        self.head = torch.nn.Linear(_HIDDEN_SIZE, 1)
        self.baseline = torch.nn.Parameter(torch.zeros(target_count + 1))
        generator = torch.Generator().manual_seed(_SEED)
        for name, parameter in self.named_parameters():
            parameter.data.uniform_(-0.3, 0.3, generator=generator)
            if "bias_hh" in name:
                parameter.data[_HIDDEN_SIZE : 2 * _HIDDEN_SIZE] = 3  # the forget gate starts open

    def forward(self, inputs: Tensor) -> Tensor:
        states, _ = self.lstm(inputs)
        return 2 * self.head(states[-1]).flatten()

    def compute_baseline(self, targets: Tensor) -> Tensor:
        """Approximate, during training, how the regression's weights will adapt to the LSTM."""
        return 2 * (targets @ self.baseline[1:] + self.baseline[0])


def _format_context_reason(feature: str) -> str:
    if feature.startswith(("the name ", "being a ")):
        return f"occurring after {feature.removeprefix('the name ').removeprefix('being ')}"
    return f"occurring after a signal {'' if feature.startswith('being') else 'with '}{feature}"
