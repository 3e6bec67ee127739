"""Distinguish a training run from a scoring run that did not log its decisions."""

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
    """Return whether a run with no decisions shows training and no sign of scoring. Test metrics are no such sign."""
    activity, labels = run.activity, run.activity.labels
    has_trained = _mention(activity.metrics, _TRAINING)
    data_files = [
        name for name in activity.files if _DATA.search(name.lower()) and not name.endswith(SIDECAR_SUFFIXES)
    ]
    if activity.logged_model:  # "churn-prediction" then names the problem that the model was trained for.
        labels = [re.sub("(?i)predict(?:ion|or)(?!s)", "", label) for label in labels]
    may_have_scored = (
        (activity.used_model and not (activity.logged_model and has_trained))
        or not run.blind_spots.keys().isdisjoint(PAYLOADS)
        or Signal.MODEL_CALL in run.signals
        or _mention(activity.metrics, _SCORING, _SCORING_METRIC)
        or _mention(labels, _SCORING, _SCORING_LABEL)
        or _mention(data_files, _SCORING, _SCORING_FILE)
    )
    return (activity.logged_model or has_trained) and not may_have_scored
