import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.text.user_files import decode

ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"))


@given(ANY_TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_reads_as_it_was_saved(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("prix;é\r\n5 €".encode("cp1252"), "prix;é\n5 €"),
        ("\ufeffé\rb".encode("utf-16-be"), "é\nb"),
        ("½".encode("cp1252"), "½"),
        (("x" * 100 + "é").encode(), "x" * 100 + "é"),
        ("# coding: latin-1\né".encode(), "# coding: latin-1\né"),
    ],
)
def test_other_files_read_as_their_editors_show_them(data, text):
    assert decode(data) == text


def test_a_byte_that_no_encoding_has_is_refused_with_the_cause(cli, tmp_path):
    (config := tmp_path / "odd.toml").write_bytes(b"# \x80 and a stray \x81")
    cli("store", "size", "--config", config).refused(2, "odd.toml", "not UTF-8, UTF-16 or Windows-1252")
