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
        (b"\x80 and a stray \x81", "€ and a stray \ufffd"),
        ("# coding: latin-1\né".encode(), "# coding: latin-1\né"),
    ],
)
def test_other_files_read_as_their_editors_show_them(data, text):
    assert decode(data) == text
