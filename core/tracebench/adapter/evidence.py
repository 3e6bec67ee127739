"""The rules for finding evidence, which every tracker's adapter shares."""

from tracebench.capsule.format.manifest import ENVELOPE, LEDGER
from tracebench.evidence import environments, libraries, tables, values
from tracebench.evidence.batches import with_batch_checked
from tracebench.evidence.discovery import Candidate, Discovery, Reading
from tracebench.evidence.fields import Field, Resolver, read_fields
from tracebench.evidence.files import (
    MOST_FILES,
    by_base_name,
    environment_file,
    read_files,
    stored_files,
    why_not_held,
    written_at,
)
from tracebench.evidence.findings import Findings, collectable
from tracebench.evidence.names import Kind, Names, matches_path, plain
from tracebench.evidence.record import Activity, Logged, Needs, Span, SpanKind, User, Users
from tracebench.evidence.sampling import UNSEEDED, is_unseeded
from tracebench.evidence.timeline import When, in_force, in_period
from tracebench.evidence.values import text_contents
from tracebench.store.scratch import ScratchMap
