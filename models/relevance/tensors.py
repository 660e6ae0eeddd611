"""Imports and configures torch."""

import warnings

with warnings.catch_warnings():
    # torch warns that NumPy is missing, which nothing here uses.
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")
    import torch
    from torch import Tensor
    from torch.nn.functional import binary_cross_entropy_with_logits

# The tensors are too small to gain from threads, and one thread makes sums deterministic.
torch.set_num_threads(1)

__all__ = ["Tensor", "binary_cross_entropy_with_logits", "to_floats", "torch"]


def to_floats(values: Tensor) -> list[float]:
    return values.flatten().tolist()  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
