#!/usr/bin/env bash
# Installs the last commit outside the checkout, from a wheel and from a git URL, and trains with it.
# The argument is a Python that has the dependencies, which are borrowed instead of being installed again.
set -euo pipefail

python=$(realpath --no-symlinks "$1")
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export LPM_CACHE_DIR=$scratch/cache PYTHONWARNINGS=ignore

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
pip() { "$python" -m pip --quiet --disable-pip-version-check "$@"; }

git clone --quiet "$repository" clone
pip wheel --no-deps --wheel-dir wheels ./clone
"$python" -m venv --without-pip venv
installed=$(packages_of venv/bin/python)
pip --python venv/bin/python install --no-deps wheels/*.whl
pip install --no-deps --target from-git "git+file://$repository"

# Every file of the package, templates and protocols too, arrives by both routes. So one training checks both.
mkdir clone/lpm_nerfstudio/bench/protocols
cp clone/configs/*.toml clone/lpm_nerfstudio/bench/protocols
for copy in "$installed" from-git; do
    diff --recursive --exclude __pycache__ clone/lpm_nerfstudio "$copy/lpm_nerfstudio"
done
rm -rf clone

packages_of "$python" >"$installed/dependencies.pth"
venv/bin/ns-lpm --help >/dev/null
venv/bin/python - <<'PYTHON'
import sys
from pathlib import Path

from lpm_nerfstudio.demo import scene

assert Path(scene.__file__).is_relative_to(sys.prefix), scene.__file__
scene.write_scene(Path("scene"), views=16, width=96, height=72, points=1000)
PYTHON
venv/bin/python -m nerfstudio.scripts.train splatfacto-lpm --data scene --max-num-iterations 300 </dev/null
