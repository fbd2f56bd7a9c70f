"""Prints the PSNR on moving pixels of every run under some folders: python scripts/measure_motion.py FOLDER..."""

import argparse
from pathlib import Path

from lpm_nerfstudio.errors import exit_on_user_error
from lpm_nerfstudio.plugin.runs.files import CONFIG
from lpm_nerfstudio.plugin.stored_run import StoredRun
from lpm_nerfstudio.report.motion import moving_scores


@exit_on_user_error()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        for config in sorted(folder.rglob(CONFIG)):
            scores = moving_scores(StoredRun(config))
            found = scores and f"{scores['psnr']:.2f} dB on {scores['share']:.1%} of the pixels"
            print(f"{config.parent}: {found or 'no fixed held-out camera sees anything move'}")


if __name__ == "__main__":
    main()
