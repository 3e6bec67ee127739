"""Switches off one kind of step recording inside a job, as another library would: it puts the original functions back."""

SWITCH_OFF = """
def switch_off(*names):
    from tracebench.capture.job import JobCapture
    from tracebench.process import patches
    from tracebench.steps.audit_hook import CoveredEvents

    installed = JobCapture.current().steps.installed
    for instrumentor in filter(None, map(installed.get, names)):
        CoveredEvents.current().names -= set(instrumentor.covered_events)
        for owner, name, before, patch in reversed(instrumentor.patches._applied):
            if patches._own_attribute(owner, name) is patch:
                delattr(owner, name) if before is patches._ABSENT else patches._assign(owner, name, before)
"""

INSTRUMENTORS = {
    "file": ("io", "os"),
    "clock": ("time", "datetime"),
    "random": ("random",),
    "uuid": ("uuid",),
    "http": ("httpx", "httpx2", "urllib3", "aiohttp"),
    "sql": ("sqlite3", "psycopg", "sqlalchemy"),
    "tool": ("langchain_core", "botocore.client"),
    "retrieval": ("langchain_core",),
    "memory": ("langgraph.checkpoint.base",),
}
"""The instrumentors that record each kind of step."""


def switched_off(kind):
    """Return a module whose import switches a kind of step off for every call of the job."""
    return f"""{SWITCH_OFF}
from tracebench.application.decision_call import DecisionInProgress

def prepare(call, usual=DecisionInProgress.prepare):
    usual(call)
    switch_off(*{INSTRUMENTORS[kind]})

DecisionInProgress.prepare = prepare
"""
