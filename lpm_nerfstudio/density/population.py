"""The Gaussians with everything that is kept for each of them, so that all change together."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lpm_nerfstudio.hosts.host import Params, Rows

Chosen = Int[Tensor, " chosen"]
Marked = Bool[Tensor, " gaussians"]
Optimizers = dict[str, torch.optim.Optimizer]
State = dict[str, Any]
"""A gsplat strategy's running state."""


def indices(marked: Marked) -> Chosen:
    return marked.nonzero()[:, 0]


def finite_rows(tensors: Iterable[Tensor]) -> Marked:
    """By their sums, since `isfinite` would copy every value."""
    return torch.stack([values.detach()[..., None].flatten(1).sum(1) for values in tensors]).sum(0).isfinite()


def highest(scores: Tensor, among: Marked, count: int) -> Marked:
    """At most `count` of those marked, by score."""
    candidates = indices(among)
    if len(candidates) <= count:
        return among
    best = scores[candidates].topk(max(count, 0), sorted=False).indices
    return torch.zeros_like(among).index_fill_(0, candidates[best], True)


@dataclass(frozen=True)
class Population:
    """gsplat's three arguments to a strategy. Every tensor in `state` has a row for each Gaussian."""

    params: Params
    optimizers: Optimizers
    state: State

    def __len__(self) -> int:
        return len(self.params["means"])

    @property
    def opacities(self) -> Float[Tensor, " gaussians"]:
        return self.params["opacities"].flatten().sigmoid()

    @property
    def sizes(self) -> Float[Tensor, " gaussians"]:
        """The longest axis."""
        return self.params["scales"].amax(-1).exp()

    @property
    def widths(self) -> Float[Tensor, " gaussians"]:
        """The second longest axis."""
        a, b, c = self.params["scales"].unbind(-1)
        return a.minimum(b).maximum(a.maximum(b).minimum(c)).exp()

    @property
    def gradients(self) -> Float[Tensor, " gaussians"]:
        """The mean gradient on screen since the last refinement."""
        return self.state["grad2d"] / self.state["count"].clamp(min=1)

    def rows(self, chosen: Chosen) -> Rows:
        return {name: values.index_select(0, chosen) for name, values in self.params.items()}

    def moments(self, name: str) -> dict[str, Tensor]:
        """Adam's running averages for one parameter."""
        state = self.optimizers[name].state.get(self.params[name], {})
        return {key: values for key, values in state.items() if key != "step"}

    @torch.no_grad()
    def replace(self, removed: Marked, added: list[Rows], parents: Chosen | None = None) -> None:
        """Removes some Gaussians and adds others, with fresh moments. The order of the rest may change.

        The first new Gaussians take the statistics of `parents`, and any others zeros. They go into the places of
        those removed, so only one tensor is ever held twice. Running out of memory leaves the population whole.
        """
        before, holes = len(self), indices(removed)
        after = before - len(holes) + sum(len(rows["means"]) for rows in added)
        stragglers = indices(~removed[after:]) + after  # kept, but beyond the new end
        places = torch.cat([holes[holes < after], torch.arange(before, max(before, after), device=holes.device)])

        def arrivals(name: str | None, values: Tensor) -> Tensor:
            if name is not None and name in self.params:
                return torch.cat([values[stragglers], *(rows[name] for rows in added)])
            sources = stragglers if name is not None or parents is None else torch.cat([stragglers, parents])
            return _resized(values[sources], len(places), zeroed=True)

        incoming = [arrivals(name, values) for name, values in self._tensors()]
        try:
            self._rebind(lambda values: _resized(values, max(before, after)))
        except BaseException:
            self._rebind(lambda values: values[:before])
            raise
        for (_, values), rows in zip(self._tensors(), incoming, strict=True):
            values.index_copy_(0, places, rows)
        if after < before:
            self._rebind(lambda values: values[:after])
            self._rebind(torch.clone)  # frees the rest

    @torch.no_grad()
    def reorder(self, order: Chosen) -> None:
        """Takes its memory first, so that running out of it leaves the population whole."""
        tensors = [values for _, values in self._tensors()]
        spare = order.new_empty(max(values.nbytes for values in tensors), dtype=torch.uint8)
        for values in tensors:
            copy = spare[: values.nbytes].view(values.dtype).view(values.shape)
            values.copy_(torch.index_select(values, 0, order, out=copy))
        self._rebind(lambda values: values)  # Whatever remembers rows knows by the parameters that they have changed.

    @torch.no_grad()
    def fade(self, chosen: Marked, opacity: float) -> None:
        """Lowers opacities to a ceiling, and forgets their momentum."""
        logits = self.params["opacities"]
        logits[chosen] = logits[chosen].clamp(max=math.log(opacity / (1 - opacity)))
        for values in self.moments("opacities").values():
            values[chosen] = 0

    def keep_at_most(self, count: int) -> None:
        """The faintest go."""
        everything = torch.ones_like(self.opacities, dtype=torch.bool)
        self.replace(highest(-self.opacities, everything, len(self) - count), [])

    def _statistics(self) -> list[str]:
        return [key for key, values in self.state.items() if isinstance(values, Tensor)]

    def _tensors(self) -> Iterator[tuple[str | None, Tensor]]:
        """Parameters by name, moments as "moment", and statistics as None."""
        for name, values in self.params.items():
            yield name, values
            yield from (("moment", moment) for moment in self.moments(name).values())
        yield from ((None, self.state[key]) for key in self._statistics())

    def _rebind(self, change: Callable[[Tensor], Tensor]) -> None:
        for name in list(self.params):
            optimizer, new = self.optimizers[name], torch.nn.Parameter(change(self.params[name].detach()))
            optimizer.state[new] = state = optimizer.state.pop(self.params[name], {})
            optimizer.param_groups[0]["params"][:] = [new]
            self.params[name] = new
            for key in list(self.moments(name)):
                state[key] = change(state[key])
        for key in self._statistics():
            self.state[key] = change(self.state[key])


def _resized(values: Tensor, count: int, zeroed: bool = False) -> Tensor:
    """With rows added at the end."""
    if count == len(values):
        return values
    result = (values.new_zeros if zeroed else values.new_empty)(count, *values.shape[1:])
    result[: len(values)] = values
    return result
