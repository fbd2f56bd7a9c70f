"""A benchmark protocol: which scenes, methods and seeds to train, and for how long."""

import dataclasses
import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from lpm_nerfstudio.errors import UserError

_IN_WHEEL, _IN_CHECKOUT = Path(__file__).with_name("protocols"), Path(__file__).parents[2] / "configs"
SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT


@dataclass(frozen=True)
class Published:
    """A paper's figure, as a mean over all the protocol's scenes."""

    name: str
    psnr: float


@dataclass(frozen=True)
class Method:
    command: list[str]
    """A method of `ns-train` and its flags."""
    steps: int
    capped_like: str | None = None
    """An earlier method, whose final count on the same scene and seed caps this one's."""
    share: float = 1.0
    """Of that count."""
    published: Published | None = None


@dataclass(frozen=True)
class Scene:
    dataparser: list[str]
    """The end of its `ns-train` commands."""
    needs: str = ""
    """A path inside the scene, without which its scores would mean something else."""


@dataclass(frozen=True)
class Protocol:
    name: str
    steps: int
    scenes: tuple[str, ...]
    seeds: tuple[int, ...]
    methods: dict[str, Method]
    dataparser: list[str]
    """The end of every `ns-train` command, unless the scene has its own."""
    listed: dict[str, Scene]
    """The scenes that the file names."""
    lpips: str | None = None
    """A network. With one, every run is scored as in the papers."""
    source: str = ""
    """Of the published figures."""

    def scene(self, name: str) -> Scene:
        return self.listed.get(name, Scene(self.dataparser))

    def restricted(self, scenes: tuple[str, ...], methods: tuple[str, ...], seeds: tuple[int, ...]) -> "Protocol":
        """With these in place of its own, where any are given. A method brings along the one that caps it."""
        for method in methods:
            if method not in self.methods:
                raise UserError(f"The protocol {self.name} has no method {method!r}. It has {', '.join(self.methods)}.")
        needed = {self.methods[label].capped_like for label in methods} | set(methods or self.methods)
        return dataclasses.replace(
            self,
            scenes=tuple(dict.fromkeys(scenes or self.scenes)),
            seeds=tuple(dict.fromkeys(seeds or self.seeds)),
            methods={label: method for label, method in self.methods.items() if label in needed},
        )


def _is_list_of(kind: type, values: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(type(value) is kind for value in values)


def _is_positive(number: Any) -> bool:
    return type(number) in (int, float) and 0 < number < math.inf


_STEPS = "a whole number above 0", lambda steps: type(steps) is int and steps > 0
_DATAPARSER = 'text such as "capture --downscale-factor 2"', lambda text: isinstance(text, str)
_TEXT = "text", lambda text: isinstance(text, str)
_TABLE = "a table", lambda rows: rows is None or isinstance(rows, dict)
_KEYS = {
    "steps": _STEPS,
    "scenes": ("a list of folder names", lambda scenes: _is_list_of(str, scenes)),
    "seeds": ("a list of whole numbers", lambda seeds: _is_list_of(int, seeds)),
    "dataparser": _DATAPARSER,
    "lpips": ('"vgg" or "alex"', lambda network: network in (None, "vgg", "alex")),
    "source": _TEXT,
    "per_scene": _TABLE,
    "methods": ('a table of lines such as lpm = "splatfacto-lpm"', lambda rows: isinstance(rows, dict) and rows),
}
_METHOD_KEYS = {
    "command": ('a method and its flags, such as "splatfacto-lpm"', lambda text: type(text) is str and text.strip()),
    "steps": _STEPS,
    "share": ("a number above 0", _is_positive),
    "published": _TABLE,
}
_PUBLISHED_KEYS = {"name": _TEXT, "psnr": ("a number above 0", _is_positive)}
_SCENE_KEYS = {"dataparser": _DATAPARSER, "needs": _TEXT}


def read_protocol(name_or_path: str) -> Protocol:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = shipped.get(name_or_path, Path(name_or_path))
    try:
        table = _checked({"source": ""} | tomli.loads(path.read_text(encoding="utf-8-sig")), _KEYS, str(path))
        methods, listed = _methods(table, path), _scenes(table, path)
        dataparser = shlex.split(table["dataparser"])
    except OSError as error:
        raise UserError(
            f"Cannot read the protocol {path} ({error.strerror}). Give a .toml file or one of: {', '.join(shipped)}."
        ) from None
    except ValueError as error:
        raise UserError(f"Cannot parse the protocol {path} ({error}). Compare it with {shipped['quick']}.") from None
    runs = table["steps"], tuple(table["scenes"]), tuple(table["seeds"]), methods
    return Protocol(path.stem, *runs, dataparser, listed, table.get("lpips"), table["source"])


def _scenes(table: dict[str, Any], path: Path) -> dict[str, Scene]:
    own = _checked(table.get("per_scene", {}), dict.fromkeys(table["scenes"], _TABLE), f"per_scene of {path}")
    scenes = {}
    for name in table["scenes"]:
        settings = {"dataparser": table["dataparser"], "needs": ""} | own.get(name, {})
        _checked(settings, _SCENE_KEYS, f"the scene {name!r} of {path}")
        scenes[name] = Scene(shlex.split(settings["dataparser"]), settings["needs"])
    return scenes


def _methods(table: dict[str, Any], path: Path) -> dict[str, Method]:
    methods: dict[str, Method] = {}
    uncapped: list[str | None] = [None]
    keys = _METHOD_KEYS | {"capped_like": ("the label of an earlier method with no such cap", uncapped.__contains__)}
    for label, given in table["methods"].items():
        settings: dict[str, Any] = {"steps": table["steps"], "share": 1.0}
        settings |= given if isinstance(given, dict) else {"command": given}
        _checked(settings, keys, f"the method {label!r} of {path}")
        if "published" in settings:
            place = f"'published' of the method {label!r} of {path}"
            settings["published"] = Published(**_checked(settings["published"], _PUBLISHED_KEYS, place))
        settings["command"] = shlex.split(settings["command"])
        methods[label] = Method(**settings)
        if methods[label].capped_like is None:
            uncapped.append(label)
    return methods


def _checked(table: dict[str, Any], keys: dict[str, Any], place: str) -> dict[str, Any]:
    for key in table:
        if key not in keys:
            raise UserError(f"There is an unknown key {key!r} in {place}. The keys there are {', '.join(keys)}.")
    for key, (expected, is_valid) in keys.items():
        if not is_valid(table.get(key)):
            raise UserError(f"In {place}, {key!r} is missing or wrong. Make it {expected}.")
    return table
