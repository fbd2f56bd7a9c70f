"""Which way imports point, and what they cost."""

import ast
import json
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import lpm_nerfstudio

PACKAGE = Path(lpm_nerfstudio.__file__).parent
ORDER = [
    ["render"],
    ["subject"],
    ["matching"],
    ["capture"],
    ["zones"],
    ["photographs"],
    ["hosts"],
    ["density"],
    ["plugin"],
    ["export", "report"],
    ["demo"],
    ["bench"],
    ["cli"],
]
"""Each imports only from earlier rows, and from the package's other single modules, which come before them all."""
ROW_OF = {name: row for row, names in enumerate(ORDER) for name in names}
FILES = sorted(PACKAGE.rglob("*.py"))


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test cannot follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def packages_loaded_by(code):
    report = "\nimport json, sys; print(json.dumps(list(sys.modules)))"
    printed = subprocess.run([sys.executable, "-c", code + report], capture_output=True, text=True, check=True).stdout
    return {name.partition(".")[0] for name in json.loads(printed.splitlines()[-1])}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_every_package_has_a_place_in_the_order():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= ROW_OF.keys()


def test_imports_run_one_way():
    edges = {
        (part_of(path), name.split(".")[1], path.relative_to(PACKAGE).as_posix())
        for path in FILES
        for name in imports_of(path)
        if name.startswith("lpm_nerfstudio.")
    }
    assert edges
    between_parts = [(user, used, path) for user, used, path in sorted(edges) if used != user and used in ROW_OF]
    assert [(path, used) for user, used, path in between_parts if ROW_OF[used] >= ROW_OF.get(user, -1)] == []


def test_the_core_knows_no_nerfstudio():
    core = [path for path in FILES if ROW_OF.get(part_of(path), -1) < ROW_OF["plugin"]]
    assert [path for path in core for name in imports_of(path) if name.partition(".")[0] == "nerfstudio"] == []


def test_whatever_is_imported_is_declared():
    """So the package also imports nothing from scripts/ or tests/."""
    project = tomli.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    imported = {name.partition(".")[0] for path in FILES for name in imports_of(path)}
    providers = packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"lpm_nerfstudio", "triton"}  # Torch brings it, or it is not used.
    assert [name for name in libraries if not declared & set(map(canonicalize_name, providers.get(name, [])))] == []


def test_our_entry_points_load_nothing_slow_into_other_methods():
    loaded = packages_loaded_by(
        "from nerfstudio.configs.method_configs import all_methods\n"
        "from nerfstudio.configs.dataparser_configs import all_dataparsers\n"
        "assert {'splatfacto-lpm', 'splatfacto-lpm-paper'} <= all_methods.keys() and 'capture' in all_dataparsers"
    )
    assert not loaded & {"numba", "kornia", "pycolmap"}


def test_ns_lpm_can_show_its_help_without_torch():
    loaded = packages_loaded_by("import lpm_nerfstudio.cli.main")
    assert "tyro" in loaded
    assert not loaded & {"torch", "nerfstudio", "numpy"}
