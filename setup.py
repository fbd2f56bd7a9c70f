"""Copies configs/ into the installed package, which pyproject.toml cannot say. Everything else is there."""

from setuptools import find_packages, setup

PROTOCOLS = "lpm_nerfstudio.bench.protocols"

setup(packages=[*find_packages(include=["lpm_nerfstudio*"]), PROTOCOLS], package_dir={PROTOCOLS: "configs"})
