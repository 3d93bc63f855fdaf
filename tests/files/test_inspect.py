import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from puffer_ext.cli.main import main
from puffer_ext.files.recording import shard_paths
from tests.files.support import make, record_counter


def inspect_json(path, capsys):
    status = main(["inspect", str(path), "--json"])
    output = capsys.readouterr()
    return status, json.loads(output.out), output.err


@pytest.mark.linux
def test_a_buffer_as_json_and_as_text(tmp_path, capsys):
    path = tmp_path / "[red]\x1b[2J.buffer"
    make("plain", 30).save(path)
    status, report, _ = inspect_json(path, capsys)
    expected = {
        "whole": True,
        "kind": "replay-buffer",
        "version": 1,
        "observation_space": "Box(0, 255, (4, 12, 12), uint8)",
        "transitions": 60,
        "capacity": 80,
        "envs": 2,
        "raw_bytes": 60 * 2 * 576,
        "file_bytes": path.stat().st_size,
    }
    assert (status, {key: report[key] for key in expected}) == (0, expected)
    assert report["raw_bytes"] / report["file_bytes"] < report["ratio"]

    assert main(["inspect", str(path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].endswith(r"[red]\x1b[2J.buffer")
    assert {"transitions 60", "version 1", f"ratio {report['ratio']:.1f}x"} <= set(lines)
    assert lines[-1] == "whole yes"


def test_a_pickled_buffer_is_checked_without_being_run(tmp_path, capsys, monkeypatch):
    path, raw = tmp_path / "replay.pkl", pickle.dumps(make("her", 30))
    monkeypatch.delattr("sb3_bridge.persistence.pickles.restore")
    path.write_bytes(raw)
    status, report, _ = inspect_json(path, capsys)
    assert (status, report["transitions"]) == (0, 60)
    for damaged, message in [(raw[:-1], "cut off"), (raw.replace(b"rows", b"rowr"), "checksum")]:
        path.write_bytes(damaged)
        status, _, errors = inspect_json(path, capsys)
        assert status == 1
        assert f"{path} is damaged" in errors and message in errors
    path.write_bytes(pickle.dumps(make("plain", 3, stock=True)))
    assert main(["inspect", str(path)]) == 2


def test_an_empty_buffer_has_no_ratio(tmp_path, capsys):
    make("her").save(tmp_path / "buffer")
    status, report, _ = inspect_json(tmp_path / "buffer", capsys)
    assert (status, report["variant"], report["transitions"], report["ratio"]) == (
        0,
        "her",
        0,
        None,
    )


def test_a_recording_and_one_of_its_shards(tmp_path, capsys, short_shards):
    for rank in (0, 1):
        record_counter(tmp_path, 50, rank=rank)
    status, report, _ = inspect_json(tmp_path, capsys)
    expected = {"shards": 6, "ranks": 2, "agents": 6, "steps": 300, "transitions": 276}
    assert (status, {key: report[key] for key in expected}) == (0, expected)
    assert report["final_observations"] is False
    status, report, _ = inspect_json(shard_paths(tmp_path)[1], capsys)
    assert (status, report["kind"], report["steps"]) == (0, "recording-shard", 60)


def test_every_damaged_shard_is_named_and_the_rest_are_counted(tmp_path, capsys, short_shards):
    cut, whole, flipped = shard_paths(record_counter(tmp_path, 50))
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x7f")
    status, report, errors = inspect_json(tmp_path, capsys)
    assert (status, report["whole"], report["shards"]) == (1, False, 1)
    assert f"{cut} is damaged: it is cut off" in errors
    assert f"{flipped} is damaged: the array" in errors
    assert whole.name not in errors


def test_a_foreign_file_and_a_missing_one(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("These are not the transitions that you are looking for.")
    status, report, _ = inspect_json(tmp_path / "notes.txt", capsys)
    assert (status, report["whole"]) == (1, False)
    assert "does not start as a puffer-ext file" in report["problems"][0]
    assert main(["inspect", str(tmp_path / "absent")]) == 2
    assert "absent does not exist" in capsys.readouterr().err


@pytest.mark.slow
def test_inspect_needs_no_framework(tmp_path):
    make("dict", 5).save(tmp_path / "buffer")
    script = (
        "import sys; from puffer_ext.cli.main import main; status = main(['inspect', 'buffer']);"
        "print(status, {'torch', 'stable_baselines3', 'pufferlib'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines()[-1:] == ["0 set()"], done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "write",
    [
        lambda file: torch.save({"weight": torch.ones(2)}, file),
        lambda file: np.savez(file, a=np.ones(2)),
        lambda file: np.save(file, np.ones(2)),
    ],
)
def test_another_programs_file_is_not_called_damaged(write, tmp_path, capsys):
    with (tmp_path / "other").open("wb") as file:
        write(file)
    assert main(["inspect", str(tmp_path / "other")]) == 2
    assert "not saved arrays, a buffer or a recording" in capsys.readouterr().err
