"""Seals a service's decisions when uvicorn shuts down, alone or as gunicorn's worker.

After a graceful shutdown uvicorn raises SIGTERM again, so no exit hook runs.
"""

import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from tracebench.adapter.models import Instrumentor, JobCapture


class UvicornInstrumentor(Instrumentor):
    """Seals and attaches once the last request and the app's own shutdown are over. It sets no signal handler."""

    def patch(self) -> None:
        self.capture = JobCapture.current()
        self.patches.wrap(sys.modules[self.name].Server, "shutdown", self._shutdown)

    async def _shutdown(
        self, run: Callable[..., Awaitable[None]], server: Any, args: Any, kwargs: Any
    ) -> None:
        """uvicorn's handler is still installed here, so a second SIGTERM does not cut the seal short."""
        try:
            await run(*args, **kwargs)
        finally:
            # Before version 0.29 there is no such list, and the process exits normally.
            if signal.SIGTERM in getattr(server, "_captured_signals", ()):
                with self.capture.faults.guard("seal the service's decisions", always=True):
                    self.capture.runs.on_terminate()
