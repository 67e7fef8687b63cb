"""The fall-back from an unreachable wandb server. wandb itself only ever runs offline here."""

from types import SimpleNamespace

from common.config import RunConfig
from common.trackers import WANDB_SECONDS, Trackers


def test_a_server_that_does_not_answer_means_offline(monkeypatch, tmp_path, capsys):
    calls, rows = [], []

    def init(mode, settings, id, resume, **_):
        calls.append((mode, id, resume))
        if mode == "online":
            raise TimeoutError(f"no answer in {settings['init_timeout']} s")
        return SimpleNamespace(define_metric=lambda *_, **__: None, log=rows.append)

    monkeypatch.setattr("common.trackers.require", lambda _: SimpleNamespace(init=init, Settings=dict))
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "made up")
    Trackers(RunConfig(wandb=True, run_dir=tmp_path), "id", 0).scalars(1, {"step": 1})
    assert calls == [("online", "id", "allow"), ("offline", "id", None)] and rows == [{"step": 1}]
    assert f"logs offline (no answer in {WANDB_SECONDS} s)" in capsys.readouterr().err
