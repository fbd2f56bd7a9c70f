"""What we want of a GPU, beside what was measured. A target whose jobs have not run has no figure."""

from collections.abc import Callable
from functools import partial

from lpm_nerfstudio.schedule import FULL_RUN

_LPM_SHARE = 0.03


def targets(jobs: dict[str, dict], sizes: list[int]) -> list[dict]:
    def row(name: str, needed: list[str], figure: Callable[..., float | None], most: float) -> dict:
        results = [jobs[job] for job in needed if job in jobs and "error" not in jobs[job]]
        measured = figure(*results) if len(results) == len(needed) else None
        return {
            "name": name,
            "measured": measured,
            "at_most": most,
            "met": None if measured is None else measured <= most,
        }

    short = ["lpm-short", "stock"]
    return [
        row(
            "LPM's rounds, as a share of training",
            ["lpm"],
            lambda run: run["lpm_seconds"] / run["train_seconds"],
            _LPM_SHARE,
        ),
        *(
            row(
                f"all of LPM while it is active, at {size:,} Gaussians",
                [f"profile-{size}", f"profile-{size}-off"],
                _share,
                _LPM_SHARE,
            )
            for size in sizes
        ),
        row("the fused loss's time over torch's", ["loss"], lambda job: job["seconds"] / job["unfused_seconds"], 1),
        *(
            row(f"{name}, at {size:,} Gaussians", [f"profile-{size}{ending}" for ending in endings], figure, most)
            for size in sizes
            for name, endings, figure, most in (
                ("a step's launches over Splatfacto's", [""], partial(_against_splatfacto, "launches"), 1),
                ("a step's kernel time over Splatfacto's", [""], partial(_against_splatfacto, "busy_seconds"), 1),
                ("a step with uploads over one without", ["-uploads", ""], partial(_ratio, "step_seconds"), 1.05),
            )
        ),
        row("dB by which the short run is below stock", short, lambda ours, stock: stock["psnr"] - ours["psnr"], 0),
        row("the short run's time over stock's", short, partial(_ratio, "train_seconds"), 1 / 10),
        row("the short run's peak memory over stock's", short, partial(_ratio, "peak_bytes"), 1),
        row("the full run's peak memory over stock's", ["lpm", "stock"], partial(_ratio, "peak_bytes"), 1),
    ]


def _ratio(figure: str, ours: dict, stock: dict) -> float:
    return ours[figure] / stock[figure]


def _against_splatfacto(figure: str, profile: dict) -> float | None:
    """Splatfacto does not run in a rehearsal."""
    return profile["splatfacto"] and _ratio(figure, profile["step"], profile["splatfacto"]["step"])


def _share(on: dict, off: dict) -> float:
    """Of a full run's interval between rounds, with what LPM adds to ordinary steps."""
    from lpm_nerfstudio.density.sampled import SampledStrategy  # The check starts before it has looked for torch.

    interval = SampledStrategy.defaults(FULL_RUN)["refine_every"]
    return 1 - interval * off["step_seconds"] / (interval * on["step_seconds"] + on["round_seconds"])


def describe(target: dict) -> str:
    if target["met"] is None:
        return f"not run  {target['name']}"
    verdict = "met" if target["met"] else "MISSED"
    return f"{verdict:<9}{target['name']}: {target['measured']:.3f}, for at most {target['at_most']:.3g}"
