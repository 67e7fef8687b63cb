"""./run, against a toy project whose only requirements are local wheels."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.jobs import ROOT


def write_wheel(folder, name):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


@pytest.mark.ci
def test_the_venv_is_built_once_stamped_on_success_and_follows_the_requirements(tmp_path):
    shutil.copy(ROOT / "run", tmp_path)
    (tmp_path / "train_ddpm.py").write_text("import first")
    write_wheel(tmp_path, "first")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    env = os.environ | {
        "PATH": f"{tmp_path}/bare/bin:{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path),
    }

    def demo(requirements):
        (tmp_path / "requirements.txt").write_text(requirements)
        result = subprocess.run([tmp_path / "run", "demo", "ddpm"], env=env, capture_output=True, text=True)
        return result.returncode == 0, "Installing" in result.stderr

    assert demo("first") == (True, True)
    assert demo("first") == (True, False)
    assert demo("first\nsecond") == (False, True)
    write_wheel(tmp_path, "second")
    assert demo("first\nsecond") == (True, True)


def test_an_unknown_demo_is_refused_before_anything_is_installed():
    result = subprocess.run([ROOT / "run", "demo", "nope"], capture_output=True, text=True)
    assert result.returncode == 2 and "ddpm" in result.stderr


@pytest.mark.parametrize(("bound", "is_enough"), [("1.0.8", True), ("1.0.9", False), ("1.0.10", False), ("0.12", True)])
def test_the_current_python_serves_only_if_no_package_is_too_old(tmp_path, bound, is_enough):
    shutil.copy(ROOT / "run", tmp_path)
    (tmp_path / "requirements.txt").write_text(f"torch>=2.11\nsome-package[extra]>={bound}  # a note\nabsent>=1\n")
    (tmp_path / "some_package-1.0.8.dist-info").mkdir()
    (tmp_path / "some_package-1.0.8.dist-info/METADATA").write_text("Name: Some_Package\nVersion: 1.0.8\n")
    (tmp_path / "train_ddpm.py").touch()
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(shutil.which("true"))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(tmp_path)}
    result = subprocess.run([tmp_path / "run", "demo", "ddpm"], env=env, capture_output=True, text=True, check=True)
    assert ("Installing" not in result.stderr) == is_enough
