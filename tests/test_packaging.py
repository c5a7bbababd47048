"""What a user gets from the wheel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {"mmcdet": "mmcdet", "aligndet": "aligndet", "configs": "mmcdet/configs"}


def test_the_installed_package_has_every_file_and_trains_elsewhere(tiny_config_file, tmp_path):
    source, site, empty = (tmp_path / name for name in ("source", "site", "empty"))
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    for name, place in PACKAGES.items():
        for file in (source / name).rglob("*.*"):
            assert (site / place / file.relative_to(source / name)).is_file()

    empty.mkdir()
    config = tiny_config_file("aligndet/swin_t.yaml", SOLVER__MAX_ITER=1)
    code = "import sys, mmcdet.cli; mmcdet.cli.main(sys.argv[1:]); print(mmcdet.__file__)"
    done = subprocess.run(
        [sys.executable, "-c", code, "demo", "--config-file", config, "--output", "run"],
        cwd=empty,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert Path(done.stdout.splitlines()[-1]).is_relative_to(site)
    assert (empty / "run/report.html").is_file()
