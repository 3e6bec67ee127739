"""Tells a run that only trained a model from one whose decisions were not logged."""

import re
from collections.abc import Iterable

from tracebench.evidence.names import SIDECAR_SUFFIXES
from tracebench.evidence.record import PAYLOADS, RunEvidence, Signal

_TRAINING = re.compile(r"\b(?:train(?:ing)?|epochs?|lr|learning rate|grad norm|val loss)\b|^loss$")
_SCORING = re.compile(
    r"\b(?:predict\w*|preds?|scor(?:ing|ed|er)|infer(?:ence)?s?|serv(?:e|ed|ing|ice)|decisions?|submissions?)\b"
)
_SCORING_METRIC = re.compile(r"\b(?:requests|approved|declined|flagged)\b")
_SCORING_LABEL = re.compile(r"\bscore\b")
_SCORING_FILE = re.compile(r"\b(?:scores|responses|answers|completions|generations)\b")
_DATA = re.compile(r"\.(?:[ct]sv|jsonl?|ndjson|parquet|np[yz]|txt|xlsx|feather|arrow)(?:\.\w{2,3})?$")


def _mention(names: Iterable[str], *patterns: re.Pattern[str]) -> bool:
    words = (re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_\d]+", " ", name).lower().strip() for name in names)
    return any(pattern.search(each) for each in words for pattern in patterns)


def only_trained(run: RunEvidence) -> bool:
    """Whether a run with no decisions shows training, and no sign of scoring. A test set's metrics are no such sign."""
    did, has_trained = run.activity, _mention(run.activity.metrics, _TRAINING)
    data = [name for name in did.files if _DATA.search(name.lower()) and not name.endswith(SIDECAR_SUFFIXES)]
    # "churn-prediction" names the problem that a model is trained for.
    labels = [
        re.sub("(?i)predict(?:ion|or)(?!s)", "", each) if did.logged_model else each for each in did.labels
    ]
    may_have_scored = (
        (did.used_model and not (did.logged_model and has_trained))
        or not run.blind_spots.keys().isdisjoint(PAYLOADS)
        or Signal.MODEL_CALL in run.signals
        or _mention(did.metrics, _SCORING, _SCORING_METRIC)
        or _mention(labels, _SCORING, _SCORING_LABEL)
        or _mention(data, _SCORING, _SCORING_FILE)
    )
    return (did.logged_model or has_trained) and not may_have_scored
