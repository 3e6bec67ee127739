import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.text.safe_text import is_secret_name, mask_secrets, one_line, shorten


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ml:hunter2@db/x",
        "https://:hunter2@host",
        "pg://me@corp:hunter2@host",
        "pg://me:123/hunter2@host",
        "https://ml:a@hunter2/b@host",
        "postgresql://db/x?user=ml&password=hunter2",
        "https://blob/x?sig=hunter2",
        '{"api_key": "my hunter2"}',
        "{'client_secret': 'hunter2'}",
        "Authorization: Bearer hunter2",
        "sk-hunter2hunter2hunter2",
    ],
)
def test_secrets_are_masked(text):
    assert "hunter2" not in mask_secrets(text)
    assert "hunt" not in shorten(text, 22)


@pytest.mark.parametrize("text", ["http://host:5000/#/models/a@b", "max_tokens=5", '{"eos_token": "x"}'])
def test_ordinary_text_is_kept(text):
    assert mask_secrets(text) == text


def test_secret_names_are_told_from_settings():
    names = ["OPENAI_API_KEY", "db.password", "hf_token", "token", "pad_token", "max_tokens"]
    assert [is_secret_name(name) for name in names] == [True] * 4 + [False] * 2


@given(st.text(st.characters()))
def test_a_line_holds_nothing_that_a_terminal_obeys(text):
    assert not set(one_line(text)) & set("\n\r\x1b\x07\x9b\u202e\u2028")


@pytest.mark.parametrize(
    "text",
    [
        "<wsse:Password Type='text'>hunter2</wsse:Password>",
        '{"pw": "hunter2"}',
        "Bearer hunter2hunter2",
        "sk_live_hunter2hunter2hunter2",
    ],
)
def test_secrets_in_bodies_are_masked(text):
    assert "hunter2" not in mask_secrets(text)
