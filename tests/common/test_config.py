from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from common.cli import parse
from common.config import Options, RunConfig, option
from common.errors import InputError
from common.runtime.config_file import read_config_file


@dataclass(frozen=True, kw_only=True)
class Toy(RunConfig):
    lr: float = option(0.1, "100% of the rate", least=0)
    name: str = option("toy", "")
    widths: tuple[int, ...] = option((1, 2), "", least=1)
    kind: Literal["a", "b"] = option("a", "")
    flip: bool = option(False, "")
    folder: Path | None = option(None, "")


@dataclass(frozen=True, kw_only=True)
class Use(Options):
    checkpoint: str | None = option(None, "")
    count: int = option(1, "")


def train(cfg: Toy, world):
    """Fit it."""


def use(cfg: Use, world):
    """Apply it."""


PRESETS = {"big": {"lr": 0.5, "epochs": 2, "widths": (8, 16), "seed": 3}}
OLD = {"train": {"lr0": "lr", "training.lr0": "lr", "port": None}, "use": {"run_dir": "checkpoint"}}


def config(*argv):
    return parse([train, use], PRESETS, OLD, [str(word) for word in argv])[1]


@pytest.fixture
def refusal(capsys):
    def run(*argv):
        with pytest.raises(SystemExit) as exit:
            config(*argv)
        assert exit.value.code == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def file(tmp_path):
    def write(contents):
        (tmp_path / "c.yaml").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return tmp_path / "c.yaml"

    return write


def test_precedence_is_defaults_config_flags_set():
    assert config().lr == 0.1
    assert config("--config", "big").lr == 0.5
    assert config("--lr", 2, "--config", "big").lr == 2
    assert config("--set", "lr=3", "--lr", 2, "--config", "big").lr == 3


def test_spellings():
    assert config("--global_batch=4") == config("--global-batch", 4) == config("--set", "global-batch=4")
    assert config("--widths", "3,4") == config("--widths", 3, 4) == config("--set", "widths=[3, 4]")
    assert config("--widths", "3,4").widths == (3, 4)
    assert config("--flip").flip and not config("--flip", "--no-flip").flip and not config("--flip", "false").flip
    assert config("--steps", "8e5").steps == config("--steps", "800_000").steps == 800_000
    assert config("--name", "1e-4").name == "1e-4"
    assert config("--name=a_b").name == "a_b"
    assert config("--local-rank=0", "use", "--local_rank", 0) == Use()


def test_old_flags(file, capsys):
    assert config("--lr0", 2).lr == config("--config", file("training:\n  lr0: 2")).lr == 2
    assert config("--set", "training.lr0=2").lr == 2
    assert config("--port", 1) == config()
    assert "--port is ignored" in capsys.readouterr().err


def test_a_flag_in_other_units_overrules_the_preset():
    assert config("--config", "big", "--global-batch", 30).resolved(items=100, ranks=1).steps == 7
    assert config("--config", "big", "--steps", 9).resolved(100, 1).steps == 9
    assert config("--batch-per-rank", 5).resolved(100, ranks=3).global_batch == 15


def test_other_commands_take_their_own_file_or_the_run_of_a_training_config(file):
    assert config("use", "--config", file("count: 4\nseed: 2")) == Use(count=4, seed=2)
    assert config("use", "--config", file("lr: 4\nseed: 2\nrun_dir: there")) == Use(checkpoint="there")
    assert (
        config("use", "--config", "big").checkpoint == str(config("--config", "big").run_dir) == "runs/big/test_config"
    )


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--lr", "nan"], "--lr must be a number"),
        (["--lr", "0,5"], "'0,5'"),
        (["--lr=-1"], "at least 0"),
        (["--steps", "1.5"], "whole number"),
        (["--steps", "1e999999999"], "whole number"),
        (["--widths", "4,0"], "at least 1"),
        (["--kind", "c"], "one of a, b"),
        (["--flip", "maybe"], "true or false"),
        (["--lr"], "expected one argument"),
        (["--set", "lr"], "KEY=VALUE"),
        (["--steps", 1, "--epochs", 1], "not both"),
        (["--lr", 1, "--lr0", 2], "the same setting"),
        (["usee"], "did you mean use"),
        (["--lr", 1, "use"], "must come first"),
        (["use", "--lr", 1], "a flag of train"),
    ],
)
def test_bad_flags(refusal, argv, words):
    assert words in refusal(*argv)


def test_a_config_built_in_python_is_checked_too():
    with pytest.raises(InputError, match="--lr must be at least 0"):
        Toy(lr=-1)


def test_help_lists_commands_presets_and_defaults(capsys):
    with pytest.raises(SystemExit) as exit:
        config("--help")
    text = capsys.readouterr().out
    assert exit.value.code == 0 and all(
        words in text for words in ("Apply it.", "big", "100% of the rate (default: 0.1)")
    )


CLEAN = "lr: 0.0001\nflip: true\nwidths: [3, 4]\nname: café\n"


@pytest.mark.parametrize(
    "contents",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN.replace("0.0001", "'1E-4'"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", "yes"),
        CLEAN.replace(": ", ":\t").replace("\n", "\t\n"),
        CLEAN.replace(": ", ":\xa0"),
        CLEAN.replace(" [3, 4]", "\n\t- 3\n\t- 4"),
        CLEAN.replace("[3, 4]", "3,4"),
        "---\n# a comment\n\n" + CLEAN + "folder:\n",
        '{"lr": 1e-4, "flip": true, "widths": [3, 4], "name": "café", "folder": null}',
    ],
)
def test_files_as_people_save_them(file, contents):
    expected = Toy(lr=1e-4, flip=True, widths=(3, 4), name="café", run_dir="r")
    assert config("--config", file(contents), "--run-dir", "r") == expected


LAUGHS = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{{', '.join(f'k{k}: *a{i}' for k in range(30))}}}\n" for i in range(6)
)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("lr: 1\nflip: no\nlr: 2", "line 3: lr is given twice"),
        ("log_every: 1\nlog-every: 2", "given twice"),
        ("widhts: [1]", "did you mean widths"),
        ("lr:", "has no value"),
        ("lr: [1, 2]", "not a list"),
        ("lr 1", "key: value"),
        ("", "no settings"),
        ("lr: 1\n  flip: no", "line 2"),
        ("lr: !!python/object/apply:os.getcwd []", "not a list"),
        (CLEAN.encode("cp1252"), "line 4: not UTF-8"),
        ("lr: \0", "not a YAML text file"),
        pytest.param("#" * 300_000, "limit of 256 KiB", id="large"),
        pytest.param("a: " + "[" * 5000, "limit of 8 levels", id="deep"),
        pytest.param("a: &a {b: *a}", "limit", id="circular"),
        pytest.param(LAUGHS, "limit of 2000 keys", id="aliases"),
    ],
)
def test_bad_files_name_the_cause(file, refusal, contents, words):
    message = refusal("--config", file(contents))
    assert words in message and "c.yaml" in message


@given(
    lr=st.floats(0, 1e12),
    seed=st.integers(-(2**63), 2**63),
    name=st.text(min_size=1).filter(str.strip),
    widths=st.lists(st.integers(1, 99)),
    flip=st.booleans(),
)
def test_a_saved_config_reads_back_equal(file, **values):
    original = Toy(run_dir=Path("/r"), **values)
    assert config("--config", file(yaml.safe_dump(original.to_dict()))) == original


@given(st.one_of(st.binary(), st.text(" \t\n:-[]{},&*!|>'\"#?%ab1").map(str.encode)))
def test_any_file_gives_settings_or_a_message(file, contents):
    try:
        settings = read_config_file(file(contents))
    except InputError as error:
        assert "c.yaml" in str(error)
    else:
        assert all(isinstance(value, str | list | None) for value in settings.values())
