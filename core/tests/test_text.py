"""Files are decoded correctly or refused, whichever supported encoding they were saved in."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainwright as tw
from trainwright.inputs.text import decode, read_text

BOM = "\ufeff"
STRAY_QUOTE = b"\x92"
"""A typographic apostrophe in Windows-1252. It is not valid UTF-8."""


def save(content):
    path = Path("notes.txt")
    path.write_bytes(content)
    return path


def read_as_stream(path, encoding=None):
    with tw.open_text(path, encoding) as file:
        return file.read()


@pytest.fixture(params=[read_text, read_as_stream])
def read(request):
    return request.param


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["steps = 3\n", 'name = "Zoë"\n', "id,city\n" + "7,Besançon or Málaga\n" * 500])
def test_every_supported_encoding_gives_the_same_text(read, encoding, text):
    assert read(save(text.replace("\n", "\r\n").encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-16-be", "utf-32-be"])
def test_a_big_endian_byte_order_mark_is_understood(read, encoding):
    assert read(save(f"{BOM}naïve\n".encode(encoding))) == "naïve\n"


@pytest.mark.parametrize("repeats", [1, 2, 300])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "é",
        "{}",
        "y=~x^(z|w)&&!q;\n",
        "🎉👍🏽\n",
        "龘靐齉爩\n",
        "\x1b[31mred\x1b[0m\x07\n",
        "┌─┬─┐\n│±│÷│\n└─┴─┘\n",
        "# coding: cp1252\nname = 'Zoë'\n",
    ],
)
def test_valid_utf8_is_read_however_unusual_its_characters(read, text, repeats):
    assert read(save((text * repeats).encode())) == text * repeats


@given(st.text(st.characters(codec="utf-8", exclude_characters=f"\0\r{BOM}"), max_size=400))
def test_any_utf8_text_survives_decoding(text):
    assert decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_character_that_straddles_the_end_of_the_sample_is_not_cut(encoding):
    for padding in range(16):
        text = "é" + "a" * padding + "\n" + "🎉é語" * 3
        assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "text",
    [
        "hyvää päivää,kyllä\n",
        "price,£5\n ",
        "25°C\n",
        "“so” \u2013 yes…\n",
        "¿Qué?,sí\n",
        "Größe,Maß\n",
        "Acme®,Foo™\n",
    ],
)
def test_a_short_windows_1252_file_is_read(read, text):
    assert read(save(text.encode("cp1252"))) == text


def test_a_windows_1252_file_whose_only_accent_comes_late_is_read(read):
    text = "a plain row,yes\n" * 20_000 + "the last café,no\n"
    assert read(save(text.encode("cp1252"))) == text


@pytest.mark.parametrize("line", [2, 1234, 10_000])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("other_rows", ["Crème brûlée für zwei,oui", "An ordinary English row,yes"])
def test_a_stray_byte_in_utf8_is_refused_with_its_line(read, other_rows, line_end, line):
    rows = ["The first café,yes".encode()] + [other_rows.encode()] * 9999
    rows[line - 1] += STRAY_QUOTE
    with pytest.raises(tw.ConfigError, match=rf"^notes.txt: line {line} has the byte 0x92.*save the file as UTF-8"):
        read(save(line_end.join(rows)))


@pytest.mark.xfail(reason="charset-normalizer takes the stray byte's line for Windows-1252", strict=True)
def test_a_stray_byte_before_the_first_utf8_character_is_refused():
    content = b"who" + STRAY_QUOTE + b"s there,me\n" + "The next café,yes\n".encode() * 1000
    with pytest.raises(tw.ConfigError, match=r"^notes.txt: line 1 has the byte 0x92"):
        read_text(save(content))


def test_a_task_file_with_a_stray_byte_in_a_comment_is_refused():
    settings = 'family = "calc_chain"\ndescription = "Répondre à la question"\n'.encode()
    Path("task.toml").write_bytes(settings + b"# don" + STRAY_QUOTE + b"t edit\n")
    with pytest.raises(tw.ConfigError, match=r"task.toml: line 3 has the byte 0x92"):
        tw.Engine().task("task.toml")


@pytest.mark.parametrize("content", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a plain row,yes\n" * 100 + b"\0"])
def test_binary_data_is_refused(read, content):
    with pytest.raises(tw.ConfigError, match=r"^notes.txt: it is not text"):
        read(save(content))


def test_another_encoding_is_read_if_it_is_named():
    text = "Сколько будет дважды два?,четыре\n" * 20
    path = save(text.encode("cp1251"))
    assert read_as_stream(path, "cp1251") == text


@pytest.mark.parametrize("encoding, message", [("utf-8", "line 2 has the byte 0xE9"), ("klingon", "unknown encoding")])
def test_a_named_encoding_that_does_not_fit_is_refused(encoding, message):
    with pytest.raises(tw.ConfigError, match=message):
        read_as_stream(save("tea\ncafé\n".encode("cp1252")), encoding)
