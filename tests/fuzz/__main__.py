"""A longer run than CI's: python -m tests.fuzz [ROUNDS [PARSER ...]]"""

import contextlib
import sys
import tempfile

from tests.fuzz.parsers import TARGETS, fuzz

escaped = False
for name in sys.argv[2:] or TARGETS:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        endings = fuzz(name, int(sys.argv[1]) if sys.argv[1:] else 5000)
    print(name, endings, flush=True)
    escaped |= not set(endings) <= {"parsed", "refused"}
sys.exit(escaped)
