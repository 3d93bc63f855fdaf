"""`puffer-ext compress`, and `compress` and `save` on the groups of h5py and zarr."""

import re
import shutil
import sys

import h5py
import numpy as np
import pytest
import torch
import zarr

import puffer_ext
from puffer_ext.arrays import sources
from puffer_ext.cli.main import main
from puffer_ext.errors import UsageError
from puffer_ext.files import progress
from tests.core.reference import assert_same, drifting
from tests.files.test_arrays import assert_same_nest, holding_itself, nested

IMAGES, ACTIONS = (
    drifting(0, 60, (16, 16, 3), 0.02),
    np.arange(120, dtype=np.float32).reshape(60, 2),
)


def fill(root):
    demo = root.create_group("data").create_group("demo_0")
    demo["actions"], demo["image"] = ACTIONS, IMAGES
    root.attrs["env"], demo.attrs["steps"], demo["image"].attrs["camera"] = "PushT", 60, "wrist"


def make(kind, folder):
    path = folder / f"source.{kind}"
    if kind == "h5":
        with h5py.File(path, "w") as file:
            fill(file)
    elif kind == "npz":
        np.savez_compressed(path, image=IMAGES, actions=np.asfortranarray(ACTIONS), fps=10)
    elif kind == "zip":
        shutil.make_archive(folder / "source", "zip", make("zarr", folder))
    else:
        fill(zarr.open_group(str(path), mode="w"))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(source, out, *options):
    return main(["compress", str(source), str(out), *options])


@pytest.mark.parametrize("kind", ["h5", "zarr", "zip", "npz"])
def test_it_converts_with_attributes_and_leaves_the_source(kind, tmp_path, capsys):
    source, out = make(kind, tmp_path), tmp_path / "new/out.safetensors"
    before = contents(tmp_path)
    assert run(source, out) == run(source, out, "--compression", "zstd3") == 0
    assert contents(tmp_path) == before | {out: out.read_bytes()}
    loaded = demo = puffer_ext.load(out)
    if kind == "npz":
        assert loaded["fps"] == 10
    else:
        demo = loaded["data"]["demo_0"]
        assert loaded[".attrs"] == {"env": "PushT"} and [*loaded["data"]] == ["demo_0"]
        assert (demo[".attrs"], demo["image.attrs"]) == ({"steps": 60}, {"camera": "wrist"})
    assert_same_nest([demo["image"], demo["actions"]], [IMAGES, ACTIONS])
    printed = capsys.readouterr().out
    assert re.search(r"image +1 +46\.1 kB +\d\.\d kB +\d+\.\dx", printed), printed
    assert re.search(r"actions .* 1\.0x", printed) and "was read back" in printed


def test_it_shows_progress(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert run(make("h5", tmp_path), tmp_path / "out") == 0
    assert re.search(r"Saving: 100%.*Comparing: 100%", capsys.readouterr().err, re.DOTALL)


def test_the_odd_values_of_hdf5_and_many_keys(tmp_path, capsys):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for number in range(50):
            file[f"demo_{number}/cam2"] = IMAGES[:2]
        file["task"], file["words"], file["none"] = "push", ["a", "bc"], h5py.Empty("f4")
        file.attrs.update(
            names=["x", "é"], low=np.zeros(2), none=h5py.Empty("f4"), raw=np.void(b"a")
        )
    assert run(tmp_path / "x.h5", tmp_path / "out") == 0
    loaded = puffer_ext.load(tmp_path / "out")
    assert (loaded["task"], loaded["words"].tolist(), loaded["none"].size) == (
        b"push",
        [b"a", b"bc"],
        0,
    )
    expected = {"low": np.zeros(2), "names": ["x", "é"], "none": None, "raw": np.void(b"a")}
    assert_same_nest(loaded[".attrs"], expected)
    assert re.search(r"demo_\*/cam2 +50 ", capsys.readouterr().out)


def ragged(file):
    file.create_dataset("steps", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2]


def looped(file):
    file["data/back"] = file["data"]


def dangling(file):
    file["gone"] = h5py.SoftLink("/nowhere")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (ragged, "'steps'.*ragged"),
        (looped, "links back"),
        (dangling, "Cannot read 'gone'"),
        (lambda file: file.create_group(".attrs"), "where attributes would go"),
    ],
)
def test_what_cannot_be_converted_is_named(change, message, tmp_path, capsys):
    with h5py.File(source := make("h5", tmp_path), "a") as file:
        change(file)
    assert run(source, tmp_path / "out") in (1, 2)
    assert re.search(message, capsys.readouterr().err) and [*tmp_path.iterdir()] == [source]


def test_bad_paths_and_files_lose_nothing(tmp_path, capsys):
    h5, npz, folder = (make(kind, tmp_path) for kind in ("h5", "npz", "zarr"))
    for source in (h5, npz):
        source.with_stem("cut").write_bytes(source.read_bytes()[:-200])
    np.savez(tmp_path / "objects.npz", infos=np.array([{}]))
    (tmp_path / "text").write_text("no data")
    before, out = contents(tmp_path), tmp_path / "out"
    for source, target, message in [
        (h5, h5, "would change the source"),
        (folder, folder / "data/x", "would change the source"),
        (h5, npz, "is no puffer-ext file"),
        (h5, folder, "folder"),
        (out, h5, "does not exist"),
        (tmp_path / "text", out, "no HDF5, zarr or .npz"),
        (tmp_path, tmp_path.parent / "out", "no zarr dataset"),
        (h5.with_stem("cut"), out, "truncated"),
        (npz.with_stem("cut"), out, "not a zip file"),
        (tmp_path / "objects.npz", out, "holds objects"),
    ]:
        assert run(source, target) in (1, 2)
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("kind", "library"), [("h5", "h5py"), ("zarr", "zarr")])
def test_a_missing_library_is_named(kind, library, tmp_path, capsys, monkeypatch):
    source = make(kind, tmp_path)
    monkeypatch.setitem(sys.modules, library, None)
    assert run(source, tmp_path / "out") == 2
    assert f"pip install {library}" in capsys.readouterr().err


def test_a_result_unlike_the_source_replaces_nothing(tmp_path, capsys, monkeypatch):
    source, out = make("h5", tmp_path), tmp_path / "out"
    puffer_ext.save(out, {"earlier": 1})
    before, read, clock = contents(tmp_path), sources._Array.__getitem__, iter(range(99))
    monkeypatch.setattr(sources._Array, "__getitem__", lambda *a: read(*a) + next(clock))
    assert run(source, out) == 1
    assert "unlike the source" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["h5", "zarr"])
def test_compress_and_save_take_a_group(kind, tmp_path):
    path = make(kind, tmp_path)
    root = h5py.File(path) if kind == "h5" else zarr.open_group(str(path), mode="r")
    puffer_ext.save(tmp_path / "x", root, "auto")
    nests = puffer_ext.compress(root), puffer_ext.load(tmp_path / "x")
    if kind == "h5":
        root.close()
    for nest in nests:
        assert_same_nest(nest, {"data": {"demo_0": {"actions": ACTIONS, "image": IMAGES}}})
        demo = nest["data"]["demo_0"]
        assert demo["image"].stats()["ratio"] > 5 and type(demo["actions"]) is np.ndarray


def test_what_is_not_worth_compressing_is_a_plain_copy():
    noise, actions = drifting(0, 60, (500,), 1), ACTIONS.copy()
    given = {"plain": (noise, actions, IMAGES[:1], torch.ones(3)), "text": "a", 3: None}
    nest = puffer_ext.compress([given | {"obs": torch.from_numpy(IMAGES)}])[0]
    assert nest.pop("obs").stats()["ratio"] > 5
    assert_same_nest(nest, given)
    assert not any(hasattr(own, "stats") for own in nest["plain"])
    actions[:] = 0
    assert_same(nest["plain"][1], ACTIONS)
    for bad, message in [(holding_itself(), "contains itself"), ({"a": nested(64)}, "64 levels")]:
        with pytest.raises(UsageError, match=message):
            puffer_ext.compress(bad)
