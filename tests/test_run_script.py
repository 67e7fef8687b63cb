"""./run, against a toy project whose only requirements are local wheels."""

import os
import shutil
import subprocess
import zipfile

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
    env = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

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
