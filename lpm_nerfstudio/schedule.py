"""When things happen, as shares of the run, so that a run of any length is a whole one."""

import math

FULL_RUN = 30_000
QUICK_RUN = 3_000
STRIDE = 2
"""Between the pixels of a subsampled step."""

_VIEWS_OF_ONE_PLACE, _HIGHEST_RATE = 100, 2.25
_SHORTEST_DEFAULT, _SIDE_PER_VISIT, _FEWEST_VISITS, _MOST_VISITS = 1_500, 4, 20, 150
_RATE_WARMUP, _SUBSAMPLED_AFTER_GROWTH = 1_000, 450
_SMALLEST_SUBSAMPLED = 128  # pixels along the shorter side
_DROPOUT_RAMP, _ENOUGH_VIEWS = 0.5, 32
_EARLIEST_LAST_RESET = 400
_ANNEALED_SHARE, _LAST_RATE = 0.4, 0.05


def useful_visits(pixels: float) -> float:
    """The visits to a view of that size after which gains flatten."""
    return min(_MOST_VISITS, math.sqrt(pixels) / _SIDE_PER_VISIT)


def default_length(views: int, pixels: float) -> int:
    """The steps for a capture with that many training views, of that many pixels on average.

    Many views share their content, so Splatfacto's run is the limit until it would leave each with too few visits.
    """
    wanted = views * useful_visits(pixels)
    return 100 * round(max(min(max(wanted, _SHORTEST_DEFAULT), FULL_RUN), _FEWEST_VISITS * views) / 100)


def scaled(step: int, run_length: int) -> int:
    """A step of Splatfacto's full run, in a run of this length."""
    return max(1, round(step * run_length / FULL_RUN))


def milestones(run_length: int) -> dict[str, int]:
    """Those that do not depend on the growth rule, by the model's names for them."""
    return {
        "sh_degree_interval": scaled(1_000, run_length),
        "stop_priors_at": scaled(24_000, run_length),
        # Until a scene has nearly settled, a step gains about as much from a quarter of the pixels.
        "stop_subsampling_at": min(scaled(24_000, run_length), run_length // 2 + _SUBSAMPLED_AFTER_GROWTH),
    }


def is_worth_subsampling(width: int, height: int) -> bool:
    return min(width, height) >= _SMALLEST_SUBSAMPLED


def free_space_steps(count: int, last: int) -> list[int]:
    """Evenly spaced. There are none in a run too short for a true surface to recover."""
    return [last * turn // count for turn in range(1, count + 1)] if last >= _EARLIEST_LAST_RESET else []


def rate_warmup(run_length: int) -> int:
    """The steps over which the learning rates of poses and exposure rise."""
    return min(scaled(_RATE_WARMUP, run_length), run_length - 1)


def annealed_rate(step: int, run_length: int) -> float:
    """A factor on a learning rate that falls towards the end of the run."""
    return min(1.0, _LAST_RATE + max(0, 1 - step / run_length) / _ANNEALED_SHARE)


def dropout_share(visits: float, pixels: float, views_of_a_place: float, most: float) -> float:
    """More than the useful visits to each view would overfit, and the more so the fewer views see a place."""
    ramp = min(1.0, max(0.0, visits / useful_visits(pixels) - 1) / _DROPOUT_RAMP)
    return most * ramp * min(1.0, max(0.0, _ENOUGH_VIEWS / max(views_of_a_place, 1) - 1))


def rate_for_length(run_length: int, views: int) -> float:
    """A factor on a quick run's learning rates. They are higher when each Gaussian is drawn in fewer steps.

    Past some number of views, more of them mean a larger scene, of which each step draws a smaller part.
    """
    return min(_HIGHEST_RATE, math.sqrt(QUICK_RUN / run_length * max(1, views / _VIEWS_OF_ONE_PLACE)))
