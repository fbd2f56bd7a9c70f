"""The entry point."""

import tyro

from lpm_nerfstudio.cli.bench import Bench
from lpm_nerfstudio.cli.demo import Demo
from lpm_nerfstudio.cli.doctor import Doctor
from lpm_nerfstudio.cli.export import Export, ExportBench, Mesh, Render
from lpm_nerfstudio.cli.report import Report
from lpm_nerfstudio.errors import exit_on_user_error
from lpm_nerfstudio.shell import escape_unprintable

Commands = Demo | Doctor | Report | Export | Render | Mesh | Bench | ExportBench

_INTERRUPTED = 130


@exit_on_user_error()
def main() -> None:
    escape_unprintable()
    style = (tyro.conf.OmitSubcommandPrefixes, tyro.conf.FlagCreatePairsOff)
    command = tyro.cli(Commands, prog="ns-lpm", description="Tools for the splatfacto-lpm methods.", config=style)
    try:
        command.main()
    except KeyboardInterrupt:
        raise SystemExit(_INTERRUPTED) from None
