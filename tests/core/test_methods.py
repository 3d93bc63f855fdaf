import numpy as np
import pytest

from puffer_ext.codec import Method, methods, parse_method
from puffer_ext.codec.compressors import libraries as compressors
from puffer_ext.errors import UsageError


@pytest.mark.parametrize(
    ("text", "name", "level"),
    [
        ("auto", "auto", None),
        (" ZSTD ", "zstd", None),
        ("zstd-3", "zstd", -3),
        ("zstd22", "zstd", 22),
        ("zstd/-100", "zstd", -100),
        ("lz4-frame/1", "lz4-frame", 1),
        ("lz4-block/-5", "lz4-block", -5),
        ("gzip0", "gzip", 0),
        ("igzip3", "igzip", 3),
        ("rle-jit", "rle-jit", None),
        ("rle-old", "rle-old", None),
    ],
)
def test_names_parse_and_print_back(text, name, level):
    method = parse_method(text)
    assert method == Method(name, level) == parse_method(str(method))


def test_a_level_in_the_name_beats_the_argument():
    assert parse_method("zstd", np.int64(5)) == Method("zstd", 5)
    assert parse_method("zstd1", 5) == Method("zstd", 1)
    assert parse_method("rle", 5) == Method("rle")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ztsd", "'ztsd'.*Did you mean 'zstd'"),
        ("lz4", "Did you mean 'lz4-"),
        ("", "Unknown compression method ''"),
        ("zstd23", "Level 23 .* -100 to 22"),
        ("gzip-1", "Level -1 .* 0 to 9"),
        ("igzip4", "0 to 3"),
        ("lz4-frame/17", "to 16"),
        ("lz4-block/13", "to 12"),
        ("delta2", "takes no level. Use 'delta'"),
    ],
)
def test_mistakes_name_the_value_and_the_fix(text, message):
    with pytest.raises(UsageError, match=message):
        parse_method(text)


def test_without_isal_igzip_warns_and_opens_what_isal_stored(monkeypatch):
    assert compressors.has_isal()
    data = memoryview(b"abc" * 500)
    packet = parse_method("igzip1").stage.seal(data)
    for module in (compressors, methods):
        monkeypatch.setattr(module, "has_isal", lambda: False)
    with pytest.warns(UserWarning, match="pip install isal"):
        stage = parse_method("igzip1").stage
    assert stage.unseal(memoryview(packet), len(data)) == data
