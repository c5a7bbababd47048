"""Package layout; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # configs/ stays at the top of the repository and ships as mmcdet/configs/ in the wheel.
    packages=[*find_packages(include=["mmcdet*", "aligndet*"]), "mmcdet.configs"],
    package_dir={"mmcdet.configs": "configs"},
    package_data={
        "mmcdet.configs": ["**/*.yaml"],
        "mmcdet.methods.mmc": ["*.yaml", "tables/*.yaml"],
        "mmcdet.evaluation.report": ["*.html"],
        "aligndet": ["*.yaml", "tables/*.yaml"],
    },
)
