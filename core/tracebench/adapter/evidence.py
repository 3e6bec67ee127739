"""The rules for finding evidence, which every tracker's adapter shares."""

from tracebench.capsule.format.manifest import ENVELOPE, LEDGER
from tracebench.evidence import environments, tables, values
from tracebench.evidence.fields import Field, Resolver, read_fields
from tracebench.evidence.files import (
    MOST_FILES,
    absent_weights,
    by_base_name,
    environment_file,
    read_files,
    stored_files,
)
from tracebench.evidence.findings import Findings, collectable
from tracebench.evidence.names import Kind, Names, matches_path, plain
from tracebench.evidence.values import text_contents
