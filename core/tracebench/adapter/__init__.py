"""All that an adapter may import from core; import-linter allows nothing else.

This module has what any adapter needs, and is quick to import. `evidence` is for reading a tracker's runs, `capture` for
watching a job, `replay` for running a model again, and `experiment` for the engine of `gpu-run`.
"""

from tracebench import instants, versions
from tracebench.capsule.format import payloads
from tracebench.capsule.read.location import CLAIM_LABEL
from tracebench.environment import rng
from tracebench.environment.runtime import describe_runtime, processor
from tracebench.errors import BadInput, Damaged, NoSuchRun, TraceBenchError, Unreachable, import_extra
from tracebench.evidence.interface import Access, Tracker
from tracebench.evidence.record import (
    ARTIFACTS,
    PAYLOADS,
    Component,
    Content,
    Decision,
    Evidence,
    Gap,
    RunEvidence,
    RunIdentity,
    Signal,
    State,
)
from tracebench.evidence.runs import ActiveRun, Holder, NoSuchDecision, TrackedRun
from tracebench.evidence.scope import Handle, Listed, Scope
from tracebench.instants import day_of
from tracebench.safe_text import counted, is_secret_name, mask_secrets, one_line, shorten, without_secrets
from tracebench.store import dependencies, durable, strict_json
from tracebench.store.blobs import Blob, digest_of
from tracebench.store.dependencies import Memo
from tracebench.store.folder import FolderObjects, is_absent
from tracebench.store.objects import Change, Objects, checked_key, is_safe_key
from tracebench.store.opening import home
from tracebench.supported import Unsupported, installed_version, require_versions
from tracebench.user_files import decode
