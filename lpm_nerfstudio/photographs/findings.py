"""What was found in each photograph, for people to read."""

from dataclasses import dataclass

_LISTED = 8


@dataclass(frozen=True)
class Finding:
    """Of one training view. Each figure is 0 if nothing was found, or that correction is switched off."""

    stops: float = 0.0
    """Its exposure, against that of the average photograph."""
    left_out: float = 0.0
    """The share of it that was taken for passers-by."""
    blur: float = 0.0
    """The length of its blur, in pixels."""
    moved: float = 0.0
    """How many pixels the adjustment of its pose shifted the picture."""

    @property
    def remarks(self) -> list[str]:
        """Empty unless something is worth a look."""
        notable = {
            f"{abs(self.stops):.1f} stops {'brighter' if self.stops > 0 else 'darker'}": abs(self.stops) >= 0.5,
            f"{self.left_out:.0%} left out as passing by": self.left_out >= 0.03,
            f"blurred over {self.blur:.0f} px": self.blur > 0,
            f"pose off by {self.moved:.1f} px": self.moved >= 1,
        }
        return [remark for remark, is_notable in notable.items() if is_notable]


def most_notable(findings: dict[int, Finding]) -> list[int]:
    """The views with remarks, the worst first."""
    ranks = {view: (len(each.remarks), each.left_out, abs(each.stops)) for view, each in findings.items()}
    return sorted((view for view in findings if findings[view].remarks), key=ranks.__getitem__, reverse=True)


def describe(names: list[str], findings: list[Finding]) -> str:
    """For the terminal: the photographs with the most wrong. Empty if there are none."""
    notable = most_notable(dict(enumerate(findings)))
    lines = [f"Corrected {len(notable):,} of the {len(names):,} training views:"] if notable else []
    lines += [f"  {names[view]}: {', '.join(findings[view].remarks)}" for view in notable[:_LISTED]]
    if len(notable) > _LISTED:
        lines.append(f"  and {len(notable) - _LISTED:,} more, which the report lists.")
    return "\n".join(lines)
