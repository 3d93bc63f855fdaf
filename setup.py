"""The one setting that pyproject.toml cannot express: find the packages, and add configs/."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["puffer_ext*", "sb3_bridge*"]), "puffer_ext.configs"])
