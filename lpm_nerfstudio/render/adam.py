"""Adam, fused on either device."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim.adam import adam

if TYPE_CHECKING:
    from lpm_nerfstudio.render.cpu.adam import Update


class FusedAdam(torch.optim.Adam):
    """`torch.optim.Adam` and its state, with torch's fused kernel on CUDA and ours on a CPU."""

    def __init__(
        self,
        params: Iterable[torch.nn.Parameter],
        lr: float,
        eps: float,
        weight_decay: float = 0,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        params = list(params)
        fused = params[0].is_cuda  # torch before 2.4 refuses it on a CPU.
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, fused=fused)
        self._selected: tuple[Tensor, Tensor] | None = None

    @property
    def has_own_kernel(self) -> bool:
        (group,) = self.param_groups
        return group["params"][0].is_cpu and not group["weight_decay"] and not hasattr(self, "found_inf")

    @property
    def parameter(self) -> Tensor:
        """Of an optimizer that has only one."""
        (parameter,) = self.param_groups[0]["params"]
        return parameter

    def select(self, rows: Tensor) -> Tensor:
        """A copy of some distinct rows of the parameter. The next step takes its gradient, and moves only those."""
        self._selected = rows, self.parameter.detach().index_select(0, rows).requires_grad_()
        return self._selected[1]

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        selected, self._selected = self._selected, None
        if selected is not None:
            self._step_rows(*selected)
        elif closure is not None or not self.has_own_kernel:
            return super().step(closure)
        else:
            from lpm_nerfstudio.render.cpu.adam import apply

            for parameter in self.param_groups[0]["params"]:
                if parameter.grad is not None:
                    apply(self.begin_step(parameter), parameter.grad)
        return None

    def begin_step(self, parameter: Tensor) -> "Update":
        """For a CPU kernel that will make the step."""
        from lpm_nerfstudio.render.cpu.adam import prepare

        (group,) = self.param_groups
        return prepare(parameter, self._state_of(parameter), group["lr"], group["betas"], group["eps"])

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state.update(step=parameter.new_zeros(()), **moments)
        return state

    @torch.no_grad()
    def _step_rows(self, rows: Tensor, values: Tensor) -> None:
        (group,), parameter = self.param_groups, self.parameter
        if values.grad is None:
            return
        if self.has_own_kernel:
            from lpm_nerfstudio.render.cpu.adam import apply

            return apply(self.begin_step(parameter), values.grad, rows)
        state = self._state_of(parameter)
        means, squares = (state[name].index_select(0, rows) for name in ("exp_avg", "exp_avg_sq"))
        settings = {name: group[name] for name in ("fused", "amsgrad", "lr", "weight_decay", "eps", "maximize")}
        beta1, beta2 = group["betas"]
        adam([values], [values.grad], [means], [squares], [], [state["step"]], beta1=beta1, beta2=beta2, **settings)
        for whole, part in (parameter, values), (state["exp_avg"], means), (state["exp_avg_sq"], squares):
            whole.index_copy_(0, rows, part)
