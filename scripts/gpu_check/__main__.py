"""Checks this checkout on a GPU, with no network. docs/contributing.md describes the parts."""

import argparse  # tyro is in the kit, which is not unpacked yet
from pathlib import Path

from gpu_check.kit import THIS_PYTHON, Kit
from gpu_check.parts import FULL, PARTS, REHEARSAL, Check
from lpm_nerfstudio.errors import UserError, exit_on_user_error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m gpu_check", description=__doc__)
    parser.add_argument("--kit", type=Path, default=Path("gpu-kit"), help="the folder of wheels and the scene")
    commands = parser.add_subparsers(dest="command", required=True)
    prepare = commands.add_parser("prepare", help="make the kit, where the project is installed and pip has a network")
    prepare.add_argument("scene", type=Path, help="a capture, in any layout that ns-train reads")
    prepare.add_argument("--python", default=THIS_PYTHON, help="the version on the machine with the GPU, such as 3.12")
    prepare.add_argument("--downscale-factor", type=int, help="divides the width and height of the images")
    run = commands.add_parser("run", help="run parts of the check")
    run.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    run.add_argument("--rehearse", action="store_true", help="on the CPU and small; it builds gsplat only if asked to")
    run.add_argument("--output", type=Path, default=Path("outputs/gpu-check/results.json"), help="parts add to it")
    return parser


@exit_on_user_error()
def main() -> None:
    arguments = _parser().parse_args()
    kit = Kit(arguments.kit.absolute())
    if arguments.command == "prepare":
        return kit.prepare(arguments.scene.absolute(), arguments.python, arguments.downscale_factor)
    if unknown := set(arguments.parts) - set(PARTS):
        raise UserError(f"There is no part {unknown.pop()!r}. The parts are {', '.join(PARTS)}.")
    parts = arguments.parts or [part for part in PARTS if not (arguments.rehearse and part == "build")]
    Check(kit, REHEARSAL if arguments.rehearse else FULL, arguments.output.absolute()).run(parts)


if __name__ == "__main__":
    main()
