"""The linear patterns mask exactly what the plain statement of each rule does."""

import random
import re

from tracebench.text.safe_text import has_signs_of_secrets
from tracebench.text.secret_shapes import mask_shapes

WORD = (
    r"(?:pass(?:word|wd|phrase)|pwd|(?<![a-z])pw|secret(?:[_.-]?key)?|(?:api|access|private|account)[_.-]?key"
    r"|(?:api|auth|access|refresh|session|security|bearer|hf|hub|github|tracking)[_.-]?token"
    r"|credentials?|authorization)"
)
URL, NAMED, VENDOR = (
    "http :// :// : : / @ @ 80 # ? me",
    '= = : " " \' \\ , ; &',
    "sk- sk_live_ hf_ ghp_ xoxb- dapi AKIA",
)
NAMES = "password PassWd passphrase pwd pw Secret api_ private- auth github. key KEY token credential s authorization"
RULES = {
    r"(://[^\s:/'\"]*:)(?!\d+/[^\s@]*[/#?])[^\s]+(?=@)": URL,
    r"(://)[A-Za-z0-9_-]{20,}(?=@)": URL,
    r"(?i)([?&;](?:token|key|sig|signature|x-amz-signature)=)[^\s&;'\"]+": "? & ; = = token Key sig nature x-amz- '",
    rf"(?i)({WORD}['\"]?\s{{0,3}}[=:]\s{{0,3}}\")(?:[^\"\\\n]|\\.)+": f'{NAMES} {NAMED} =" ":"',
    rf"(?i)({WORD}['\"]?\s{{0,3}}[=:]\s{{0,3}}')[^'\n]+": f"{NAMES} {NAMED} =' ':'",
    rf"(?i)({WORD}[ ]?[=:][ ]?)(?:Bearer |Basic )?[^\s&;,'\"]+": f"{NAMES} {NAMED} Bearer basic \u017fecret ap\u0130",
    r"()\b(?:sk-|sk_live_|sk_test_|hf_|gh[pousr]_|glpat-|xox[bap]-|dapi|AKIA|AIza)[A-Za-z0-9_-]{16,}": f"{VENDOR} - é",
    rf"(?i)(<(?:\w+:)?{WORD}(?: [^<>]*)?>)[^<]+": "< < > > x: pw Secret api_key = /",
    r"(\bBearer )(?=[A-Za-z_.~+/-]*\d)[\w.~+/=-]{12,}": "Bearer Bearer . = abcdefghijkl",
    r"()\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*": "eyJ eyJabcdefgh .eyJabcdefgh. . -",
    r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)[^-]+": "-----BEGIN~ RSA~ PRIVATE~KEY----- -",
}


def test_the_same_text_is_masked_as_by_the_plain_rules():
    draw, rules, times_used = random.Random(25), list(map(re.compile, RULES)), dict.fromkeys(RULES, 0)
    for _ in range(10_000):
        pieces = " ".join([*draw.choices(list(RULES.values()), k=draw.randint(1, 2)), "~ ~ x a1b2c3d4e5"])
        expected = text = "".join(draw.choices([*pieces.split(), "\n"], k=draw.randint(2, 16))).replace(
            "~", " "
        )
        for rule in rules:
            expected, count = rule.subn(r"\g<1>***", expected)
            times_used[rule.pattern] += count
        assert mask_shapes(text) == expected, text
        assert expected == text or not text.isascii() or has_signs_of_secrets(text), text
    assert all(times_used.values()), times_used
