"""For following a tracker's runs inside a job. Start with `TrackerHooks`, which reports them to `JobCapture.runs`."""

from tracebench.application.decisions import traced_decision
from tracebench.audit.assessment import audit_run
from tracebench.capsule.write.writer import RunWriter
from tracebench.capture.interface import TrackerHooks
from tracebench.capture.pins import Pin
from tracebench.capture.traces import EndedTrace
from tracebench.capture.watched_run import WatchedRun
