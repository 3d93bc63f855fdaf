"""The frames engine's second stage. Each frame becomes the smallest of up to three packets."""

import numpy as np

from puffer_ext.codec.compressors.stages import Stage
from puffer_ext.codec.pixel.canvas import Geometry
from puffer_ext.codec.planes import PLANAR, Interleaving, from_planes, to_planes
from puffer_ext.codec.runtime.pool import map_on_threads
from puffer_ext.engines.checks import require
from puffer_ext.engines.frames import tables as t

Data = bytes | memoryview

# A packet of the frame itself that loses by more than this is not tried for some frames.
_CLOSE, _REST = 3, 8


class Packets:
    def __init__(self, stage: Stage, geometry: Geometry) -> None:
        self._stage, self._width = stage, geometry.width
        width, pixel, _, plane = geometry
        whole_planes = plane and not (width % plane or plane % pixel)
        # Drawn art repeats whole colours, which a compressor sees only with the planes interleaved.
        self._order = (
            Interleaving(plane // pixel, width // plane, pixel) if whole_planes else PLANAR
        )
        self._resting = {t.RAW_PACKET: 0, t.INTERLEAVED_PACKET: 0}

    def seal(self, form: int, data: Data, frame: np.ndarray) -> tuple[int, Data]:
        """The new form and bytes of an entry that holds `frame` as `data`."""
        if form != t.RAW and len(packet := self._stage.seal(memoryview(data))) < len(data):
            form, data = form - t.PIXELS + t.PIXELS_PACKET, packet
        for kind, resting in self._resting.items():
            interleaves = kind == t.INTERLEAVED_PACKET
            if (resting and form != t.RAW) or (interleaves and self._order.pixels == 1):
                self._resting[kind] = max(0, resting - 1)
                continue
            pixels = from_planes(frame.copy(), self._order) if interleaves else frame
            packet = self._stage.seal(pixels.data)
            self._resting[kind] = _REST * (len(packet) > _CLOSE * len(data))
            if len(packet) < len(data):
                form, data = kind, packet
        return form, data

    def open(self, kinds: np.ndarray, packets: list[memoryview]) -> tuple[np.ndarray, np.ndarray]:
        """Their frames and records end to end, and the edges between those."""

        def open_one(place: int) -> Data:
            data = self._stage.unseal(packets[place], self._width)
            if known[place] != t.PIXELS_PACKET:
                require(len(data) == self._width, "a packet holds no frame")
            if known[place] == t.INTERLEAVED_PACKET:
                return to_planes(np.frombuffer(data, np.uint8), self._order).data
            return data

        known = kinds.tolist()
        opened = map_on_threads(open_one, range(len(packets)), sum(map(len, packets)))
        edges = np.cumsum([0, *map(len, opened)], dtype=np.int64)
        return np.frombuffer(b"".join(opened), np.uint8), edges


def split_by_sizes(data: np.ndarray, sizes: np.ndarray) -> list[memoryview]:
    ends, view = np.cumsum(sizes, dtype=np.int64).tolist(), data.data
    return [view[end - size : end] for end, size in zip(ends, sizes.tolist(), strict=True)]
