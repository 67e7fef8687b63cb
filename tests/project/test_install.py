"""The wheel and a git URL, each in a new venv outside the checkout. It borrows the dependencies of this Python."""

import sys
import tomllib
import zipfile

import pytest

from tests.jobs import PACKAGES, ROOT, TORCHRUN, loopback_only, starts
from tests.samples import write_input
from tests.smoke import free_port
from tests.venvs import call, copy_project, make_venv

pytestmark = [pytest.mark.ci, pytest.mark.xdist_group("install")]
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
SOURCES = [*ROOT.glob("*.py"), *(file for name in (*PACKAGES, "examples") for file in (ROOT / name).rglob("*.py"))]
ASSETS = [*ROOT.glob("pipelines/*/weights/*"), *ROOT.glob("pipelines/**/*.html")]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A git repository of the working tree."""
    folder = copy_project(tmp_path_factory.mktemp("project") / "quintet")
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m."]):
        call("git", *words, folder=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(project):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", project.parent, project)
    return next(project.parent.glob("quintet-*.whl"))


def installed(requirement, folder):
    """The new venv's bin folder. pip fails if a dependency is missing."""
    call(make_venv(folder) / "python", "-m", "pip", "install", requirement)
    return folder / "bin"


@pytest.fixture(scope="module")
def from_wheel(wheel):
    return installed(wheel, wheel.parent / "venv")


@pytest.fixture
def start(jobs):
    """Beside a user's own packages of the same names."""
    for name in PACKAGES:
        (jobs.folder / name).mkdir()
        (jobs.folder / name / "__init__.py").write_text("raise RuntimeError('the wrong package')")
    return lambda *words: jobs.start(*words, env={"PYTHONPATH": ""})


def test_the_wheel_holds_the_source_the_weights_and_the_pages_and_nothing_else(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert ASSETS and held == {str(file.relative_to(ROOT)) for file in SOURCES + ASSETS}


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=() if "examples" in COMMANDS[name] else pytest.mark.slow)
        for name in sorted(COMMANDS.keys() - {"quintet-study"})
    ],
)
def test_each_command_trains_and_its_run_keeps_its_script(from_wheel, start, tmp_path, command):
    start(from_wheel / command, "--config", "smoke", "--run-dir", "run", "--steps", 2).succeeds()
    source = ROOT / f"{COMMANDS[command].partition(':')[0].replace('.', '/')}.py"
    assert (tmp_path / "run/scripts/step_00000000" / source.name).read_bytes() == source.read_bytes()


def test_a_command_runs_alone_with_procs_and_under_torchrun_and_can_be_studied(from_wheel, start, tmp_path):
    smoke = (from_wheel / "train-ddpm", "--config", "smoke", "--run-dir", "run", "--steps")
    start(*smoke, 2).succeeds()
    start(*smoke, 4, "--procs", 2).succeeds()
    torchrun = (from_wheel / "python", "-P", *TORCHRUN[1:], f"--master-port={free_port()}", "--nproc-per-node=2")
    start(*loopback_only(), *torchrun, "--no-python", *smoke, 6).succeeds()
    assert [(one["step"], one["world_size"]) for one in starts(tmp_path / "run")] == [(0, 1), (2, 2), (4, 2)]
    assert "done   6/6" in start(from_wheel / "quintet-study", "run").succeeds().output


@pytest.mark.slow
def test_a_git_url_installs_the_same(project, from_wheel, start, tmp_path):
    from_git = installed(f"git+file://{project}", tmp_path / "venv")
    ours, theirs = (
        {
            file.relative_to(venv): file.read_bytes()
            for end in ("py", "safetensors", "md")
            for file in venv.glob(f"lib/**/*.{end}")
        }
        for venv in (from_git.parent, from_wheel.parent)
    )
    assert (
        ours == theirs and len(ours) == len(SOURCES + ASSETS) and all((from_git / name).exists() for name in COMMANDS)
    )
    start(from_git / "train-gvs", "render", ROOT / "examples/street.png", "--frames", 1).succeeds()


@pytest.mark.parametrize(
    ("words", "result"),
    [
        ("run-inr-compress encode photo.png --bpp 2 --effort fast", "encoded/photo.inr"),
        ("train-ddpm sample --count 1 --sample-steps 2", "runs/digits-v1/generated/000000.png"),
        ("train-gifs generate scan.xyz --resolution 16", "generated/scan.obj"),
        ("train-gvs render map.png --frames 1", "rendered/map/color_0000.png"),
        ("train-holo generate photo.png --slm 64 96 --pitch 8 --distance 2", "holograms/photo_phase_g.png"),
    ],
    ids=lambda value: value.split()[0] if " " in value else "",
)
def test_each_main_command_works_with_no_checkpoint(from_wheel, start, jobs, words, result):
    for name in ("photo.png", "scan.xyz", "map.png"):
        write_input(jobs.folder / name, seed=0)
    command, *flags = words.split()
    start(from_wheel / command, *flags).succeeds()
    assert (jobs.folder / result).stat().st_size > 0
