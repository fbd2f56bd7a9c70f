"""Makes every rank's model the first's: at the start, after a refinement, and when memory has run out."""

from typing import TypedDict, cast

import torch
from nerfstudio.engine.optimizers import Optimizers
from torch import Tensor

from lpm_nerfstudio.density.population import State
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin.model import LpmModel
from lpm_nerfstudio.plugin.ranks.group import Group
from lpm_nerfstudio.plugin.runs.checkpoints import random_state, restore_random_state
from lpm_nerfstudio.plugin.runs.files import mapped_tensors
from lpm_nerfstudio.plugin.runs.step import MEMORY_ATTEMPTS, if_memory_allows


class _Copy(TypedDict):
    parameters: dict[str, Tensor]
    moments: dict[str, dict[int, dict[str, Tensor]]]
    strategy: State
    scene_depth: float
    has_dome: bool


class Replica:
    """Only the first rank refines. A GPU adds in no fixed order, so ranks that each refined would drift apart."""

    def __init__(self, model: LpmModel, optimizers: Optimizers, ranks: Group) -> None:
        self._model, self._optimizers, self._ranks = model, optimizers.optimizers, ranks

    def drop_gaussians(self) -> None:
        """Follow it with `copy_first`."""
        if self._ranks.is_first:
            self._model.strategy.lower_budget(self._model.gauss_params, self._optimizers, self._model.strategy_state)

    def copy_first(self) -> None:
        for _ in range(MEMORY_ATTEMPTS):
            if self._copy():
                return
            self.drop_gaussians()
        raise UserError("A rank has no memory for the Gaussians. Free some, or lower --pipeline.model.max-gs-num.")

    @torch.no_grad()
    def _copy(self) -> bool:
        """Whether every rank had room."""
        ranks, device = self._ranks, self._model.device
        own = self._state() if ranks.is_first else cast(_Copy, {})
        outline, random = ranks.message_of(0, (mapped_tensors(own, _without_values), random_state(device)))
        if ranks.is_first:
            state = if_memory_allows(lambda: mapped_tensors(own, lambda values: values.to(device).contiguous()))
        else:
            self._model.zero_grad()
            state = if_memory_allows(lambda: mapped_tensors(outline, lambda like: _room_for(like, device)))
        if any(ranks.highest(state is None)) or state is None:
            return False
        mapped_tensors(state, ranks.copy_from_first)
        if not ranks.is_first:
            self._adopt(state)
            restore_random_state(random, device)
        return True

    def _state(self) -> _Copy:
        return {
            "parameters": {name: values.detach() for name, values in self._model.named_parameters()},
            "moments": {name: optimizer.state_dict()["state"] for name, optimizer in self._optimizers.items()},
            "strategy": self._model.strategy_state | {"error_maps": []},
            "scene_depth": self._model.scene_depth,
            "has_dome": self._model.dome.exists,
        }

    def _adopt(self, state: _Copy) -> None:
        model, successors = self._model, {}
        for path, old in list(model.named_parameters()):
            owner, _, name = path.rpartition(".")
            successors[old] = torch.nn.Parameter(state["parameters"][path], old.requires_grad)
            setattr(model.get_submodule(owner), name, successors[old])
        for name, optimizer in self._optimizers.items():
            parameters = optimizer.param_groups[0]["params"]
            parameters[:] = [successors[old] for old in parameters]
            optimizer.state.clear()
            optimizer.state.update({parameters[index]: each for index, each in state["moments"][name].items()})
        model.strategy_state.clear()
        model.strategy_state.update(state["strategy"])
        model.scene_depth, model.dome.exists = state["scene_depth"], state["has_dome"]  # A checkpoint has its own.


def _without_values(values: Tensor) -> Tensor:
    return _room_for(values, "meta")


def _room_for(like: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=device)
