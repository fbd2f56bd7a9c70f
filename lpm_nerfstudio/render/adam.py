"""Adam, fused on either device."""

from collections.abc import Callable, Iterable

import torch


class FusedAdam(torch.optim.Adam):
    """`torch.optim.Adam` and its state, with torch's fused kernel on CUDA and ours on a CPU."""

    def __init__(
        self, params: Iterable[torch.nn.Parameter], lr: float, eps: float, weight_decay: float = 0, beta2: float = 0.999
    ) -> None:
        params = list(params)
        fused = params[0].is_cuda  # torch before 2.4 refuses it on a CPU.
        super().__init__(params, lr=lr, betas=(0.9, beta2), eps=eps, weight_decay=weight_decay, fused=fused)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        (group,) = self.param_groups
        plain = closure is None and not group["weight_decay"] and not hasattr(self, "found_inf")
        if not (plain and group["params"][0].is_cpu):
            return super().step(closure)
        from lpm_nerfstudio.render.cpu.adam import update

        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state.update(
                    step=parameter.new_zeros(()),
                    exp_avg=torch.zeros_like(parameter),
                    exp_avg_sq=torch.zeros_like(parameter),
                )
            steps = state["step"].numpy()
            steps += 1
            update(
                parameter,
                parameter.grad,
                state["exp_avg"],
                state["exp_avg_sq"],
                int(steps),
                group["lr"],
                group["betas"],
                group["eps"],
            )
        return None
