import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import factorlens as fl
from helpers import regression, tiny


def squares(progress):
    return {"square": progress.step**2} if progress.step in (0, 5) else None


def interrupt(progress):
    if progress.step == 7:
        raise KeyboardInterrupt


def interrupted_and_resumed(logger, out):
    """The checkpoint is at step 4, so steps 5 to 7 are made twice."""
    options = {"steps": 10, "out": out, "checkpoint_every": 4, "progress": False}
    callbacks = [squares, fl.log_to(logger, every=3), interrupt]
    with pytest.raises(KeyboardInterrupt):
        fl.train(tiny("implicit"), regression(), callbacks=callbacks, **options)
    callbacks = [squares, fl.log_to(logger, every=3)]
    return fl.train(tiny("implicit"), regression(), callbacks=callbacks, **options)


def check(logged, run):
    losses = run.history.set_index("step")["loss"]
    assert [step for step, _ in logged["loss"]] == [3, 6, 6, 9, 10]
    assert all(value == pytest.approx(losses[step]) for step, value in logged["loss"])
    assert logged["square"] == [(0, 0), (5, 25), (5, 25)]


def test_tensorboard_gets_the_history_also_of_a_resumed_run(tmp_path):
    with SummaryWriter(tmp_path / "board") as writer:
        run = interrupted_and_resumed(writer, tmp_path / "run")
        events = EventAccumulator(str(tmp_path / "board")).Reload()  # before it is closed
    logged = {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}
    check({tag: [(e.step, e.value) for e in each] for tag, each in logged.items()}, run)


def wandb_records(file):
    """The file is a LevelDB log, and a short one has a single block."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, start = file.read_bytes(), 7
    while start < len(data):
        _, size, _ = struct.unpack_from("<IHB", data, start)
        yield Record.FromString(data[start + 7 : start + 7 + size])
        start += 7 + size


@pytest.mark.slow
def test_wandb_gets_the_history_also_of_a_resumed_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    import wandb

    settings = wandb.Settings(console="off", x_disable_meta=True, x_disable_stats=True)
    try:
        with wandb.init(dir=tmp_path, settings=settings) as logger:
            run = interrupted_and_resumed(logger, tmp_path / "run")
    finally:
        wandb.teardown()
    records = list(wandb_records(next(tmp_path.glob("wandb/offline-*/*.wandb"))))
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
    ]
    names = ("loss", "square")
    check({name: [(row["step"], row[name]) for row in rows if name in row] for name in names}, run)
    axes = {each.metric.name: each.metric.step_metric for each in records}
    assert [axes[name] for name in names] == ["step", "step"]


def test_the_loss_is_read_only_when_it_is_sent(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(fl.Progress, "loss", property(lambda self: read.append(self.step)))
    with SummaryWriter(tmp_path) as writer:
        callbacks = [squares, fl.log_to(writer, every=4)]
        fl.train(tiny("implicit"), regression(), steps=9, callbacks=callbacks, progress=False)
    assert read == [0, 4, 8, 9]


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match=r"wandb.init\(\) or a TensorBoard SummaryWriter, got str"):
        fl.log_to("runs/board")
    with pytest.raises(ValueError, match="every must be at least 1"):
        fl.log_to(None, every=0)
