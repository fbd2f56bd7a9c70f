"""The settings of a run: its data, machine and viewer.

A run's `config.yml` names these classes, so they stay in this module. Every nerfstudio command imports it, so whatever
is slow to import waits until it is needed.
"""

import os
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import tyro
from nerfstudio.configs.base_config import LocalWriterConfig, LoggingConfig, MachineConfig, ViewerConfig
from nerfstudio.configs.dataparser_configs import all_dataparsers
from nerfstudio.data.datamanagers.full_images_datamanager import FullImageDatamanagerConfig
from nerfstudio.data.dataparsers.base_dataparser import DataParserConfig
from nerfstudio.data.dataparsers.nerfstudio_dataparser import NerfstudioDataParserConfig
from nerfstudio.engine.trainer import TrainerConfig
from nerfstudio.pipelines.base_pipeline import VanillaPipelineConfig

from lpm_nerfstudio import schedule
from lpm_nerfstudio.errors import UserError, exit_on_user_error
from lpm_nerfstudio.health import choose_device
from lpm_nerfstudio.matching.config import MatchingConfig
from lpm_nerfstudio.plugin.compat import (
    adapt_ns_viewer,
    allow_automatic_device,
    command_started_at,
    config_being_opened,
    typed_flags,
)
from lpm_nerfstudio.plugin.dataparser import CaptureParserConfig
from lpm_nerfstudio.plugin.flags import check_flags, settings_in
from lpm_nerfstudio.plugin.migration import SETTINGS_VERSION, migrate
from lpm_nerfstudio.plugin.model_config import AnnealConfig, DecayConfig, LpmModelConfig
from lpm_nerfstudio.shell import escape_unprintable

if TYPE_CHECKING:
    from lpm_nerfstudio.plugin.datamanager import LpmDatamanager
    from lpm_nerfstudio.plugin.pipeline import LpmPipeline
    from lpm_nerfstudio.plugin.runs.additions import Extension
    from lpm_nerfstudio.plugin.runs.origin import Origin
    from lpm_nerfstudio.plugin.trainer import LpmTrainer

    Dataparser = DataParserConfig
else:
    # Nerfstudio's choice of dataparsers, in which `nerfstudio-data` loads seed points as it does for Splatfacto.
    _DATAPARSERS = all_dataparsers | {"nerfstudio-data": NerfstudioDataParserConfig(load_3D_points=True)}
    Dataparser = tyro.conf.OmitSubcommandPrefixes[
        tyro.extras.subcommand_type_from_defaults(_DATAPARSERS, prefix_names=False)
    ]

_THIS_MACHINE_ONLY = "127.0.0.1"


class _Unstored:
    """Leaves out of `config.yml` the attributes that are not fields. They describe this process, and have no flags."""

    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]


class _DatamanagerState(_Unstored):
    if TYPE_CHECKING:  # Tyro would evaluate the annotations.
        earlier_run: Path | None
        extension: Extension | None
    earlier_run = None
    """The folder of the run that is being opened or continued."""
    extension = None
    """That run's views, if photographs are being added to them."""


class _TrainerState(_Unstored):
    if TYPE_CHECKING:
        origin: Origin | None
        _folder: Path | None
        _asked_machine: "LpmMachineConfig | None"
        _derived: tuple[str, ...]
    origin = None
    """The run to continue."""
    has_automatic_timestamp = _is_resolved = False
    started_at = 0.0
    """When the command started, as `time.time` counts."""
    _folder = None
    _asked_machine = None
    """The real settings, while `machine` shows nerfstudio one process. The trainer starts the others."""
    _derived = ()
    """The settings that `fit_schedules` has filled in."""


@dataclass
class LpmDatamanagerConfig(_DatamanagerState, FullImageDatamanagerConfig):
    """Whole photographs, and the matches between them."""

    dataparser: Dataparser = field(default_factory=CaptureParserConfig)
    cache_images: Literal["cpu", "gpu"] = "gpu"
    """Where images are kept, as far as they fit. The rest are read when they are needed."""
    cache_images_type: Literal["uint8"] = "uint8"  # type: ignore[assignment]
    """Images are always kept as bytes."""
    train_cameras_sampling_strategy: Literal["random", "fps", "spread"] = "random"  # type: ignore[assignment]
    """The order of the training views. spread keeps those that follow each other far apart."""
    train_cameras_sampling_seed: int | None = None  # type: ignore[assignment]
    """Seeds the order of the training views. None: --machine.seed."""
    matching: MatchingConfig = field(default_factory=MatchingConfig)
    """How correspondences between training views are found."""

    @exit_on_user_error()
    def setup(self, **kwargs: Any) -> "LpmDatamanager":
        from lpm_nerfstudio.plugin.datamanager import LpmDatamanager

        return LpmDatamanager(self, **kwargs)  # type: ignore[abstract]  # as its base class is


@dataclass
class LpmPipelineConfig(VanillaPipelineConfig):
    """The photographs and the model."""

    datamanager: LpmDatamanagerConfig = field(default_factory=LpmDatamanagerConfig)
    """The photographs, and the matches between them."""
    model: LpmModelConfig = field(default_factory=LpmModelConfig)
    """The Gaussians, and how they grow."""

    @exit_on_user_error()
    def setup(self, **kwargs: Any) -> "LpmPipeline":
        from lpm_nerfstudio.plugin.pipeline import LpmPipeline

        escape_unprintable()  # Nerfstudio prints an emoji when it has opened a run.
        return LpmPipeline(self, **kwargs)


@dataclass
class LpmMachineConfig(MachineConfig):
    """The machine to train on."""

    device_type: Literal["auto", "cpu", "cuda"] = "auto"  # type: ignore[assignment]
    """auto takes CUDA where torch finds a GPU, and the CPU elsewhere."""
    num_devices: int = 1
    """The GPUs, or CPU processes, on each machine. Every one draws a view in each step."""

    @property
    def ranks(self) -> int:
        return self.num_devices * self.num_machines


def _quiet_logging() -> LoggingConfig:
    return LoggingConfig(steps_per_log=50, local_writer=LocalWriterConfig(enable=False), profiler="none")


@dataclass
class LpmTrainerConfig(_TrainerState, TrainerConfig):
    """A run whose device and schedules follow from the machine and from --max-num-iterations."""

    machine: LpmMachineConfig = field(default_factory=LpmMachineConfig)
    """The machine to train on."""
    logging: LoggingConfig = field(default_factory=_quiet_logging)
    """What is recorded while training."""
    viewer: ViewerConfig = field(default_factory=lambda: ViewerConfig(websocket_host=_THIS_MACHINE_ONLY))
    """The live viewer."""
    pipeline: LpmPipelineConfig = field(default_factory=LpmPipelineConfig)
    """The photographs and the model."""
    max_num_iterations: int | None = None  # type: ignore[assignment]
    """The length of the whole run, which every schedule follows. None: as many steps as suit the capture."""
    max_minutes: float | None = None
    """Chooses the length so that the whole command takes this long, unless max-num-iterations is reached first."""
    load_dir: Path | None = None
    """A run to resume with its own settings, or a Splatfacto run to continue: its folder or its checkpoints'."""
    longest_run: tyro.conf.Suppress[int | None] = None
    """The most steps that a timed run may take. Its max-num-iterations is replaced by the length that fits."""
    longest_run_follows_capture: tyro.conf.Suppress[bool] = False
    """Whether a timed run was given no length, so that it may take all the steps that its capture needs."""
    settings_version: tyro.conf.Suppress[int] = SETTINGS_VERSION
    """Tells `migrate` which release wrote the settings."""

    def __post_init__(self) -> None:
        allow_automatic_device()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        migrate(self)

    @property
    def length(self) -> int:
        """`max_num_iterations`, once it is known."""
        assert self.max_num_iterations is not None
        return self.max_num_iterations

    def method_defaults(self) -> "LpmTrainerConfig":
        from nerfstudio.configs.method_configs import all_methods

        return cast(LpmTrainerConfig, deepcopy(all_methods.get(str(self.method_name), self)))

    @property
    def is_in_place(self) -> bool:
        """Whether this is an existing run, in the folder where it was found."""
        return self._folder is not None

    def set_timestamp(self) -> None:
        self.has_automatic_timestamp |= self.timestamp == TrainerConfig.timestamp
        super().set_timestamp()

    def set_experiment_name(self) -> None:
        data = self.pipeline.datamanager.data
        if self.experiment_name is None and data is not None and data.is_file() and data.suffix != ".json":
            self.experiment_name = data.stem  # a video
        super().set_experiment_name()

    def get_base_dir(self) -> Path:
        return self._folder or super().get_base_dir()

    @exit_on_user_error()
    def get_checkpoint_dir(self) -> Path:
        # The one call that `ns-eval`, `ns-render`, `ns-export` and `ns-viewer` make before they load anything.
        if (path := config_being_opened()) is not None:
            self._open(path.absolute().parent)
        return super().get_checkpoint_dir()

    def _open(self, folder: Path) -> None:
        from lpm_nerfstudio.plugin.runs.checkpoints import checkpoint_path, choose_step, read_checkpoint

        adapt_ns_viewer(_viewer_class, _THIS_MACHINE_ONLY)
        self._folder = self.pipeline.datamanager.earlier_run = folder
        self._use_capture(_found_again(self.pipeline.datamanager.data))
        models = super().get_checkpoint_dir()
        self.load_step: int | None = choose_step(models, self.load_step)
        # Nerfstudio, which loads it, would answer damage with a traceback.
        read_checkpoint(checkpoint_path(models, self.load_step), lazily=True)

    def print_to_terminal(self) -> None:
        """The settings are in `config.yml`."""

    @exit_on_user_error()
    def save_config(self) -> None:
        """`ns-train` calls this before it reads the device. The trainer writes the file, once it holds the folder."""
        self.resolve()
        if self.machine.ranks > 1 and self._asked_machine is None:
            self._asked_machine, self.machine = self.machine, replace(self.machine, num_devices=1, num_machines=1)

    @exit_on_user_error()
    def setup(self, **kwargs: Any) -> "LpmTrainer":
        from lpm_nerfstudio.plugin.trainer import LpmTrainer

        self.resolve()
        self.machine, self._asked_machine = self._asked_machine or self.machine, None
        return LpmTrainer(self, **kwargs)

    def resolve(self) -> None:
        """Settles everything that was left to be chosen, so that `config.yml` records it."""
        if self._is_resolved:
            return
        self.set_timestamp()
        self.started_at = command_started_at()
        if self.machine.device_type == "auto":
            self.machine.device_type = choose_device()
        given = self._given_capture()
        if earlier := self.load_dir or self.load_checkpoint:
            self._inherit_from(earlier)
        check_flags(self)
        self._use_capture(given or _found_again(self._given_capture()))
        if self.origin is not None:
            self._follow_capture(self.origin, is_given=given is not None)
        if self.max_num_iterations is not None:
            self.fit_schedules(self.max_num_iterations)
        if self.pipeline.datamanager.train_cameras_sampling_seed is None:
            self.pipeline.datamanager.train_cameras_sampling_seed = self.machine.seed
        if self.origin is not None:
            self._choose_folder(self.origin)
        if self.max_minutes is not None and self.longest_run is None:
            self._guess_length(self.max_minutes)
        self._is_resolved = True

    def _guess_length(self, minutes: float) -> None:
        """Matching comes before any step can be timed, and takes time in proportion to the length that is planned."""
        from lpm_nerfstudio.plugin.runs.forecast import first_guess

        origin, steps_done, planned = self.origin, 0, 0
        if origin and origin.checkpoint and not (origin.is_splatfacto or self.pipeline.datamanager.extension):
            steps_done, minutes = origin.checkpoint["step"] + 1, minutes - origin.checkpoint["train_seconds"] / 60
            planned = (earlier.longest_run or earlier.length) if (earlier := origin.settings) else 0
        self.longest_run_follows_capture = self.max_num_iterations is None
        self.longest_run = self.max_num_iterations or max(schedule.FULL_RUN, planned)
        self.fit_schedules(min(steps_done + first_guess(minutes), self.longest_run))

    def fit_schedules(self, run_length: int) -> None:
        """Sets the run's length, and the settings that follow from it unless the user gave them. It can be repeated."""
        self.max_num_iterations = run_length
        unset = [setting for setting in settings_in(self) if setting.value is None or setting.path in self._derived]
        for setting in unset:
            if setting.path in self._derived:
                setattr(setting.owner, setting.name, None)
        self.pipeline.model.fit_to_run(run_length, self.machine.ranks)
        for group in self.optimizers.values():
            if isinstance(group["scheduler"], AnnealConfig | DecayConfig):
                group["scheduler"].fit_to_run(run_length)
        self._derived = tuple(setting.path for setting in unset if setting.value is not None)

    def _inherit_from(self, path: Path) -> None:
        from lpm_nerfstudio.plugin.runs.origin import find_origin
        from lpm_nerfstudio.plugin.runs.resume import inherit_settings

        self.origin = origin = find_origin(path, self)
        inherit_settings(self, origin)
        # Stored, these would make every later command open that checkpoint in place of the run's latest.
        self.load_dir = self.load_step = self.load_checkpoint = None

    def _follow_capture(self, origin: "Origin", is_given: bool) -> None:
        from lpm_nerfstudio.plugin.runs.additions import follow_capture
        from lpm_nerfstudio.plugin.runs.console import explained_endings

        with explained_endings(origin.folder):
            follow_capture(self, origin, is_given)
        if origin.checkpoint is not None:
            self.pipeline.datamanager.earlier_run = origin.folder

    def _choose_folder(self, origin: "Origin") -> None:
        from lpm_nerfstudio.plugin.runs.resume import continues_in_place

        if origin.settings is not None and continues_in_place(self, origin):
            self._folder, self.output_dir = origin.folder, origin.settings.output_dir
            self.timestamp = origin.settings.timestamp

    def _given_capture(self) -> Path | None:
        """Nerfstudio has three places for it."""
        datamanager = self.pipeline.datamanager
        is_default = datamanager.dataparser.data == Path() and "data" not in typed_flags()
        return self.data or datamanager.data or (None if is_default else datamanager.dataparser.data)

    def _use_capture(self, data: Path | None) -> None:
        if data is None:
            raise UserError("No capture was given. Add --data with the path of your photographs or video.")
        datamanager = self.pipeline.datamanager
        self.data = datamanager.data = datamanager.dataparser.data = Path(os.path.abspath(data.expanduser()))


def _viewer_class() -> type:
    from lpm_nerfstudio.plugin.viewer.viewer import LpmViewer

    return LpmViewer


def _found_again(capture: Path | None) -> Path | None:
    """`ns-eval` has no flag for a capture that has moved."""
    moved_to = os.environ.get("LPM_DATA")
    return Path(moved_to) if moved_to and capture is not None and not capture.exists() else capture
