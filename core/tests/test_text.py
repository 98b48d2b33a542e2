"""Files are decoded correctly or refused, whichever supported encoding they were saved in."""

from pathlib import Path

import pytest

import trainwright as tw
from trainwright.inputs.text import read_text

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


@pytest.mark.parametrize(
    "row", ["🎉👍🏽,yes", "二加二是多少,四", "Сколько будет?,четыре", "y=~x^(z|w)&&!q;,no", "┌─┬─┐,box"]
)
def test_utf8_in_any_script_is_read(read, row):
    text = "prompt,answer\n" + f"{row}\n" * 40
    assert read(save(text.encode())) == text


def test_utf8_code_with_a_few_rare_symbols_is_read(read):
    text = Path(tw.__file__).read_text() + 'SIGNS = "$€£¥₹ <>≠≤≥±√π ÷"\n'
    assert read(save(text.encode())) == text


def test_an_empty_file_is_empty_text(read):
    assert read(save(b"")) == ""


def test_a_windows_1252_file_whose_only_accent_comes_late_is_read(read):
    text = "a plain row,yes\n" * 20_000 + "the last café,no\n"
    assert read(save(text.encode("cp1252"))) == text


def test_windows_1252_that_happens_to_hold_a_utf8_sequence_is_read(read):
    text = "frage,antwort\n" + "Wie heißt das Wort für die Straße?,grün\n" * 40 + "Was ist ein „Fuß“?,ein Maß\n"
    assert read(save(text.encode("cp1252"))) == text


@pytest.mark.parametrize("line", [1, 123, 300])
@pytest.mark.parametrize("usual_row", ["Crème brûlée für zwei,très bien", "An ordinary English row,yes"])
def test_a_stray_byte_in_utf8_is_refused_wherever_it_is(read, usual_row, line):
    rows = [usual_row.encode()] * 300
    rows[50] = "The only café,yes".encode()
    rows[line - 1] += STRAY_QUOTE
    with pytest.raises(tw.ConfigError, match=r"^notes.txt: it is not text in UTF-8.*save it as UTF-8"):
        read(save(b"\n".join(rows)))


def test_a_task_file_with_a_stray_byte_in_a_comment_is_refused():
    settings = 'family = "calc_chain"\ndescription = "Répondre à la question"\n'.encode()
    Path("task.toml").write_bytes(settings + b"# don" + STRAY_QUOTE + b"t edit\n")
    with pytest.raises(tw.ConfigError, match=r"task.toml: .*save it as UTF-8"):
        tw.Engine().task("task.toml")


@pytest.mark.parametrize("content", [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"a plain row,yes\n" * 100 + b"\0"])
def test_binary_data_is_refused(read, content):
    with pytest.raises(tw.ConfigError, match=r"^notes.txt: it is not text"):
        read(save(content))


def test_another_encoding_is_read_if_it_is_named():
    text = "Сколько будет дважды два?,четыре\n" * 20
    path = save(text.encode("cp1251"))
    assert read_as_stream(path, "cp1251") == text


@pytest.mark.parametrize("encoding, message", [("utf-8", "it is not utf-8"), ("klingon", "unknown encoding")])
def test_a_named_encoding_that_does_not_fit_is_refused(encoding, message):
    with pytest.raises(tw.ConfigError, match=message):
        read_as_stream(save("tea\ncafé\n".encode("cp1252")), encoding)
