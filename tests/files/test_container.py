import io
import json
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy
import xxhash
from gymnasium import spaces

from puffer_ext.errors import DamagedDataError, UsageError
from puffer_ext.files import container, progress
from puffer_ext.files.infos import decode_infos, encode_infos
from puffer_ext.files.spaces import build_space, describe_space
from tests.files.support import MIXED, as_bits, read_contents, write_contents

CONTENTS = container.Contents(
    "example",
    {"name": "caf\u00e9", "count": 3},
    {
        "flags": np.array([True, False, True]),
        "floats": np.array([[np.nan, -0.0], [np.inf, 1]], np.float32).T,
        "scalar": np.array(2**63 + 1, np.uint64),
        "empty": np.zeros((0, 4), np.int16),
    },
)


@pytest.fixture
def path(tmp_path):
    write_contents(tmp_path / "example.bin", CONTENTS)
    return tmp_path / "example.bin"


def read(raw):
    return container.read(io.BytesIO(raw), "example", "Reading")


def with_header(raw, change):
    """Edit the header and seal it again, by the specification in docs/format.md alone."""
    end = 8 + int.from_bytes(raw[:8], "little")
    table = json.loads(raw[8:end])
    change(table)
    text = json.dumps(table, separators=(",", ":")).encode()
    checksum = xxhash.xxh3_64_hexdigest(text[47:]).encode()
    return len(text).to_bytes(8, "little") + text[:31] + checksum + text[47:] + raw[end:]


def test_we_and_the_safetensors_package_read_back_what_was_written(path):
    ours = read_contents(path)
    assert ours.meta == CONTENTS.meta
    for arrays in (ours.arrays, safetensors.numpy.load_file(path)):
        assert dict(as_bits(arrays)) == dict(as_bits(CONTENTS.arrays))


def test_every_single_flipped_bit_is_found(path):
    raw = bytearray(path.read_bytes())
    for bit in range(8 * len(raw)):
        raw[bit // 8] ^= 1 << bit % 8
        with pytest.raises(DamagedDataError):
            read(raw)
        raw[bit // 8] ^= 1 << bit % 8


def test_every_other_length_is_found(path):
    raw = path.read_bytes()
    for length in range(len(raw)):
        with pytest.raises(DamagedDataError, match=f"cut off after {length} "):
            read(raw[:length])
    with pytest.raises(DamagedDataError, match="2 extra bytes"):
        read(raw + b"\r\n")


def test_a_newer_version_is_refused_by_name(path):
    path.write_bytes(
        with_header(path.read_bytes(), lambda t: t["__metadata__"].update(version="2"))
    )
    with pytest.raises(UsageError, match=r"example\.bin.*version '2'.*version 1.*Upgrade"):
        read_contents(path)


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"shape": [2**50], "data_offsets": [24, 24 + 2**50]}, "cut off after"),
        ({"shape": [2**40]}, "do not fit its shape"),
        ({"shape": [0, 2**70]}, "past the limit"),
        ({"shape": [1] * 99}, "at most 30 axes"),
        ({"shape": [-3]}, "not a shape"),
        ({"dtype": "O"}, "not one of"),
        ({"data_offsets": [0, 3]}, "does not follow"),
    ],
)
def test_absurd_arrays_are_refused_from_the_header_alone(path, claim, message):
    raw = with_header(path.read_bytes(), lambda table: table["flags"].update(claim))
    with pytest.raises(DamagedDataError, match=message):
        container.read_header(io.BytesIO(raw))


def test_an_absurd_header_length_is_refused(path):
    with pytest.raises(DamagedDataError, match=f"claims {2**60} bytes, outside the limits"):
        read((2**60).to_bytes(8, "little") + path.read_bytes()[8:])


def test_a_pickle_is_not_run_and_the_error_says_what_opens_it(path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(path.parent / "ran"),)

    path.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UsageError, match="load_replay_buffer"):
        read_contents(path)
    assert not (path.parent / "ran").exists()


def test_a_pipe_is_refused_instead_of_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="not a file"):
        read_contents(tmp_path / "pipe")


def test_progress_shows_only_for_long_work(path, capsys, monkeypatch):
    read_contents(path)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e-9)
    read_contents(path)
    output = capsys.readouterr()
    assert "Reading: 100%" in output.err
    assert not output.out


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0.1]), np.float32([0, np.inf])),
        spaces.Box(-(2**63), 2**63 - 1, (2, 2), np.int64),
        spaces.Box(0, 1, (), np.float16),
        spaces.Box(0, 1, (3,), bool),
        spaces.Discrete(5, start=-2),
        spaces.MultiDiscrete([5, 400], np.int32, start=[1, 0]),
        spaces.MultiBinary(3),
        spaces.MultiBinary((2, 3)),
        MIXED,
    ],
    ids=repr,
)
def test_spaces_survive_json(space):
    built = build_space(json.loads(json.dumps({"s": describe_space(space)})), "s", allow_dict=True)
    assert (built, repr(built), built.dtype) == (space, repr(space), space.dtype)


def test_a_space_that_a_file_cannot_describe_is_named():
    with pytest.raises(UsageError, match=r"Tuple\(Discrete\(2\)\)"):
        describe_space(spaces.Tuple([spaces.Discrete(2)]))


def test_info_dicts_keep_their_types_and_bits():
    infos = [
        {"array": {"tuple": np.float32([[np.nan, -0.0]])}, 3: (1, [2.5, None]), "flag": np.True_},
        {"r": np.float64(0.1), "inf": float("-inf"), "none": np.zeros((0, 2), np.int8), "s": "x"},
    ]
    assert as_bits(decode_infos(encode_infos(infos))) == as_bits(infos)
