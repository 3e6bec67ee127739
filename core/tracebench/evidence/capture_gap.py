"""A gap in what was recorded of a decision: what is missing, where the user's code needed it, and the fix."""

from pydantic import PositiveInt

from tracebench.store.strict_json import Document
from tracebench.text.safe_text import one_line

IN_A_STEP = "move that call into a function of its own, with @tracebench.step above it"
AS_PLAIN_DATA = "use plain data there, such as numbers, text, lists, dicts, arrays or tables"
REMOVE_CAUSE = "remove this cause, and run the job again"


class CaptureGap(Document):
    """Something that a decision used, and that was not recorded."""

    # A gap is signed, shared by many decisions and never erased, so no field may quote a request, a path or a host.

    what: str
    """A noun phrase that completes "Not recorded: …"."""
    fix: str = REMOVE_CAUSE
    file: str | None = None
    """One of the user's source files, by its path within the application."""
    line: PositiveInt | None = None
    blocks: bool = True
    """Whether it rules out a replay. If not, a replay is still tried, and the clean room names what was reached for."""

    def sentence(self) -> str:
        return one_line(f"{self.file}:{self.line}: {self.what}" if self.file and self.line else self.what)
