"""Pixel records against the format in NumPy. test_codec.py runs these on both vector paths."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puffer_ext.codec.pixel.canvas import Geometry, canvas_for, space_for
from puffer_ext.codec.pixel.frames import encoded, listed_lines
from tests.core.reference import assert_same, drifting, pixel_frame, scrolling

shapes = st.tuples(st.integers(1, 4), st.integers(8, 30), st.integers(8, 90))
seeds = st.integers(0, 1000)


def geometry_of(shape):
    planes, rows, columns = shape
    return Geometry(planes * rows * columns, 1, columns, rows * columns * (planes > 1))


def decoded(record, base, geometry):
    """By the kernel, or None if it finds damage."""
    canvas = canvas_for(geometry)
    space = space_for(canvas)[0]
    for start in (canvas.frame, canvas.base):
        space[start:][: canvas.width] = base
    lines = listed_lines(np.frombuffer(record, np.uint8), np.array([[0, len(record)]]), geometry)
    frames = space[: canvas.record].copy()
    frame = frames[canvas.frame :][: canvas.width].copy()
    for start in (canvas.frame, canvas.base):
        assert_same(frames[start:][: canvas.width], frame)
        frames[start:][: canvas.width] = 0
    assert not frames.any(), "the zeros around a frame were written"
    return frame if lines[0] >= 0 else None


@st.composite
def pairs(draw):
    shape, seed = draw(shapes), draw(seeds)
    speed = draw(st.tuples(st.integers(0, 20), st.integers(0, 20)))
    base, frame = scrolling(seed, 2, shape, speed).reshape(2, -1)[:: draw(st.sampled_from([1, -1]))]
    specks = np.diff(drifting(seed, 2, base.shape, draw(st.sampled_from([0, 0.01, 0.3]))), axis=0)
    return base, frame + specks[0], geometry_of(shape)


@given(pairs(), st.booleans())
def test_a_record_means_what_the_format_says(pair, alone):
    base, frame, geometry = pair
    record = encoded(frame, None if alone else base, geometry)[0].tobytes()
    base = base * (not alone)
    assert_same(pixel_frame(record, base, geometry), frame)
    if len(record) <= geometry.width:
        assert_same(decoded(record, base, geometry), frame)


@given(pairs(), st.integers(1, 300), st.integers(1, 300), st.integers(0, 9000))
def test_a_wrong_geometry_is_still_exact(pair, pixel, row, plane):
    base, frame, geometry = pair
    geometry = Geometry(geometry.width, pixel, row, plane)
    assert_same(pixel_frame(encoded(frame, base, geometry)[0].tobytes(), base, geometry), frame)


@given(pairs(), st.integers(0, 10**6), st.integers(0, 255), st.integers(-3, 3))
def test_a_damaged_record_is_refused_or_decodes_as_the_format_says(pair, place, value, growth):
    base, frame, geometry = pair
    record = bytearray(encoded(frame, base, geometry)[0].tobytes())
    record[place % min(len(record), 1 + place // 1000)] = value
    record = bytes(record + bytes(3))[: len(record) + growth]
    if (got := decoded(record, base, geometry)) is not None:
        assert_same(got, pixel_frame(record, base, geometry))


@pytest.mark.parametrize("speed", [(0, 3), (5, 0), (2, 7)])
def test_scrolling_costs_little_more_than_what_comes_into_view(speed):
    shape = 3, 64, 64
    base, frame = scrolling(0, 2, shape, speed).reshape(2, -1)
    assert len(encoded(frame, base, geometry_of(shape))[0]) < frame.size * (0.05 + sum(speed) / 50)


def test_a_frame_alone_gains_from_its_rows_and_planes():
    shape = 3, 64, 64
    frame = scrolling(0, 1, shape).ravel()
    assert len(encoded(frame, None, geometry_of(shape))[0]) < frame.size / 4


def test_every_vector_path_writes_these_bytes():
    shape, digest = (3, 37, 50), 0
    frames = scrolling(0, 20, shape).reshape(20, -1) + drifting(0, 20, (5550,), 0.02) // 128
    for base, frame in zip([None, *frames], frames, strict=False):
        digest = zlib.crc32(encoded(frame, base, geometry_of(shape))[0], digest)
    assert digest == 434775811
