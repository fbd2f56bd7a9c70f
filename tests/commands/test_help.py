"""The flags of our commands: each has help, and each number has a range."""

import copy
import dataclasses
import math
import re
import subprocess
import sys
import typing

import pytest
import tyro
from nerfstudio.configs.dataparser_configs import all_dataparsers
from nerfstudio.configs.method_configs import all_methods
from run_commands import ALL_METHODS

from lpm_nerfstudio.cli.main import Commands
from lpm_nerfstudio.errors import UserError
from lpm_nerfstudio.plugin import compat, flags
from lpm_nerfstudio.plugin.methods import splatfacto_lpm, splatfacto_lpm_paper
from lpm_nerfstudio.plugin.run_config import LpmDatamanagerConfig


def classes_in_config(value):
    if dataclasses.is_dataclass(value):
        yield type(value)
        value = vars(value)
    if isinstance(value, dict):
        for inner in value.values():
            yield from classes_in_config(inner)


def classes_in_annotation(annotation):
    if dataclasses.is_dataclass(annotation):
        yield annotation
        inner = typing.get_type_hints(annotation).values()
    else:
        inner = typing.get_args(annotation)
    for each in inner:
        yield from classes_in_annotation(each)


def our_flags(classes):
    """Fields that we declare and that are not groups of other fields."""
    ours = {base for each in classes for base in each.__mro__ if base.__module__.startswith("lpm_")}
    for config in filter(dataclasses.is_dataclass, ours):
        for name, annotation in vars(config).get("__annotations__", {}).items():
            if not name.startswith("_") and not any(classes_in_annotation(annotation)):
                yield config, name


@pytest.mark.parametrize(
    ("classes", "known_flag"),
    [
        (classes_in_config(splatfacto_lpm.config), "matcher"),
        (classes_in_config(splatfacto_lpm_paper.config), "enabled"),
        (classes_in_annotation(Commands), "jobs"),
    ],
)
def test_every_flag_of_ours_has_help(classes, known_flag):
    found = list(our_flags(classes))
    assert known_flag in [name for _, name in found]
    assert [(config.__name__, name) for config, name in found if not compat.field_help(config, name)] == []


def settings_of(method):
    config = copy.deepcopy(all_methods[method])
    return config, {setting.flag: setting for setting in flags.settings_in(config)}


def test_the_help_is_short_and_names_only_real_flags():
    command = [sys.executable, "-m", "nerfstudio.scripts.train", "splatfacto-lpm", "--data", "x", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(shown.stdout.splitlines()) < 35 and "custom_fwd" not in shown.stderr
    named = set(re.findall(r"--[a-z.-]*[a-z]", shown.stdout))
    assert "--downscale-factor" in named and named - settings_of("splatfacto-lpm")[1].keys() == {"--help-all"}


def test_the_full_help_lists_what_has_an_effect(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ns-train", "splatfacto-lpm", "--help-all"])
    flags.with_help(splatfacto_lpm_paper)
    with pytest.raises(SystemExit):
        flags.with_help(splatfacto_lpm)
    listed = re.findall(r"^  (--\S+) \(default", capsys.readouterr().out, re.MULTILINE)
    assert {"--pipeline.model.sh-degree", "--optimizers.means.optimizer.lr", "--lens"} <= set(listed)
    assert not {"--mixed-precision", "--pipeline.model.enable-collider", "--pipeline.model.noise-lr"} & set(listed)


def test_a_dataparser_keeps_its_own_help(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["ns-train", "splatfacto-lpm", "colmap", "--help"])
    assert flags.with_help(splatfacto_lpm) is splatfacto_lpm


@pytest.mark.parametrize(("words", "loads"), [([], True), (["--load-3D-points", "False"], False)])
def test_nerfstudio_data_loads_seed_points_as_it_does_for_splatfacto(words, loads):
    config = tyro.cli(tyro.conf.FlagConversionOff[LpmDatamanagerConfig], args=["nerfstudio-data", *words])
    assert config.dataparser.load_3D_points is loads


def test_every_range_belongs_to_a_flag():
    configs = [all_methods[method] for method in ALL_METHODS] + list(all_dataparsers.values())
    assert flags.RANGES.keys() <= {setting.name for config in configs for setting in flags.settings_in(config)}


@pytest.mark.parametrize("method", ALL_METHODS)
def test_no_number_may_be_negative_or_infinite(method):
    config, settings = settings_of(method)
    config.fit_schedules(100)
    flags.check_flags(config)
    numbers = [each for each in settings.values() if type(each.value) in (int, float) and each.has_effect]
    assert len(numbers) > 50
    for setting, wrong in zip(numbers, [-2, math.nan, math.inf] * len(numbers), strict=False):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=f"{setting.flag} is {wrong}"):
            patch.setattr(setting.owner, setting.name, wrong)
            flags.check_flags(config)


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [
        ("--pipeline.model.sh-degree", 5, "0 or more and at most 4"),
        ("--pipeline.model.resolution-schedule", 0, "1 or more"),
        ("--pipeline.model.ssim-lambda", 1.5, "at most 1"),
        ("--pipeline.model.grid-shape", (16, 0, 8), "1 or more"),
        ("--pipeline.model.lpm.error-quantile", 1.0, "above 0 and below 1"),
        ("--machine.seed", 2**32, "at most 4294967295"),
        ("--downscale-factor", 0, "1 or more"),
    ],
)
def test_a_value_out_of_range_is_told_its_range(flag, value, message):
    config, settings = settings_of("splatfacto-lpm")
    setattr(settings[flag].owner, settings[flag].name, value)
    with pytest.raises(UserError, match=f"{flag} is .*{message}"):
        flags.check_flags(config)
