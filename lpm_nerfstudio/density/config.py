"""LPM's settings. Stored runs name this module, and every nerfstudio command imports it: keep it light."""

from dataclasses import dataclass


@dataclass
class LpmConfig:
    """Localized Points Management. `enabled`, `seed` and a `dense_views` of None are for ns-train alone."""

    enabled: bool = True
    """Trace errors to 3D zones and repair them. Without it nothing is matched."""
    densify: bool = True
    """In a zone, densify at a lower gradient than elsewhere."""
    insert: bool = True
    """Put a new Gaussian in each zone that has none."""
    reset: bool = True
    """Fade the Gaussians that lie before a zone, or in free space, so that they must earn their opacity again."""
    prune: bool = True
    """Remove at least as many Gaussians as were added: those that the pictures depend on least."""
    seed: bool = False
    """Also start from Gaussians where the matches meet, and so never from a random cube."""
    dense_views: int | None = 0
    """How many views, spread over the capture, are matched at every pixel. None: one for 30 steps, and at least 24."""
    anchor_weight: float = 0.0
    """The weight of a loss that holds the rendered depth to the matches. ns-train takes it on every other step."""
    views_per_round: int = 8
    """How many of the steps before each refinement give an error map."""
    error_quantile: float = 0.4
    """A pixel is flagged when its error is above this quantile of its image's."""
    patch_share: float = 0.85
    """A patch is wrong when more than this share of its pixels is flagged."""
    min_error: float = 0.0
    """A wrong patch also has at least this mean error, as a share of its image's brightness."""
    everywhere: bool = False
    """A control for benchmarks: densify anywhere. Insertion and the reset still use the zones."""
    redundant_share: float = 0.0
    """A round also prunes the Gaussians whose contribution is below this share of the median."""
    threshold_factor: float = 0.5
    """The gradient that densifies in a zone, as a share of densify-grad-thresh."""
    most_densified: float = 1.0
    """The largest share of all Gaussians that a round densifies. The highest gradients go first."""
    reset_opacity: float = 0.02
    """The opacity that the reset leaves. Nothing is culled until the next refinement."""
    reset_views: int = 2
    """In how many of a round's views a Gaussian must lie in front of a zone to be reset."""
    reset_margin: float = 0.7
    """A Gaussian is in front of a zone when its depth is below this share of the nearest match that it covers."""
    free_space_resets: int = 0
    """How many times ns-train also fades what the matches see through anywhere, until stop-priors-at."""

    @property
    def error_limits(self) -> dict:
        """As `error_map` takes them."""
        return {"quantile": self.error_quantile, "share": self.patch_share, "least": self.min_error}
