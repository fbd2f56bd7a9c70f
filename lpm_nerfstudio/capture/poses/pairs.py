"""Which photographs are worth matching before their poses are known. The number grows linearly with theirs."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

Pair = tuple[int, int]
"""Two indices of photographs, the lower first."""

NEXT_IN_ORDER = (1, 2)
MOST_ALIKE = 7
WORDS = 64
SAMPLES = 30_000
_ROWS_AT_ONCE = 512


class Retrieval:
    """Finds photographs that look alike, by VLAD on a vocabulary learnt from the capture itself."""

    def __init__(self, descriptors: Sequence[Tensor]) -> None:
        share = SAMPLES // len(descriptors) + 1
        words = _vocabulary(torch.cat([d[:: len(d) // share + 1] for d in descriptors]).float())
        residuals = torch.stack([normalize(_residuals(d.float(), words)[0]).flatten() for d in descriptors])
        self._summaries = normalize(residuals - residuals.mean(0))

    def first_pairs(self, most_alike: int = MOST_ALIKE) -> set[Pair]:
        """Each photograph with those just after it and those that look most like it."""
        count = len(self._summaries)
        following = {(i, i + step) for step in NEXT_IN_ORDER for i in range(count - step)}
        return following | self.most_alike(range(count), most_alike, np.arange(count))

    def most_alike(
        self, rows: Iterable[int], count: int, groups: np.ndarray, tried: Collection[Pair] = ()
    ) -> set[Pair]:
        """For each of `rows`, `count` new pairs with photographs of another group than its own."""
        pairs: set[Pair] = set()
        for block in torch.tensor(list(rows), dtype=torch.long).split(_ROWS_AT_ONCE):
            rankings = (self._summaries[block] @ self._summaries.T).argsort(dim=1, descending=True, stable=True)
            for i, ranking in zip(block.tolist(), rankings.numpy(), strict=True):
                pairs.update(_new_pairs(i, ranking[groups[ranking] != groups[i]], count, tried))
        return pairs


def pair_of(one: int, other: int) -> Pair:
    return min(one, other), max(one, other)


def _new_pairs(index: int, partners: Iterable[int], count: int, tried: Collection[Pair]) -> Iterable[Pair]:
    """The first `count` that have not been tried."""
    pairs = (pair_of(index, int(other)) for other in partners)
    return islice((pair for pair in pairs if pair not in tried), count)


def _vocabulary(samples: Tensor) -> Tensor:
    """A few rounds of k-means."""
    words = samples[:: len(samples) // WORDS + 1].clone() if len(samples) else torch.zeros(1, 128)
    for _ in range(8):
        sums, counts = _residuals(samples, words)
        words += sums / counts.clamp(min=1)[:, None]
    return words


def _residuals(descriptors: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
    """For each word, the sum of its differences from the descriptors nearest to it, and their number."""
    nearest = torch.cdist(descriptors, words).argmin(1)
    sums = torch.zeros_like(words).index_add_(0, nearest, descriptors - words[nearest])
    return sums, nearest.bincount(minlength=len(words))
