"""Stand-ins for OpenAI and Anthropic clients that a replay's start-up does not create. Their requests are httpx steps."""

from typing import Any

from tracebench.adapter.steps import StepInstrumentor
from tracebench.process import known_secrets
from tracebench.text.safe_text import MASK
from tracebench_libraries.steps.httpx import is_stock_client

_CLIENTS = ("OpenAI", "AsyncOpenAI", "Anthropic", "AsyncAnthropic")


class OpenaiSteps(StepInstrumentor):
    """Describes a client by its class and address, and never by its key."""

    versions = "openai>=1"
    uses_sockets = True

    def patch(self, library: Any) -> None:
        self._classes = {name: getattr(library, name) for name in _CLIENTS if hasattr(library, name)}

    def describe(self, value: Any) -> dict[str, Any] | None:
        if type(value) not in self._classes.values():
            return None
        known_secrets.remember(str(value.api_key))
        if value._custom_query or not is_stock_client(value._client):
            return None
        return {
            "class": type(value).__name__,
            "base_url": str(value.base_url),
            "max_retries": value.max_retries,
        }

    def stand_in(self, description: dict[str, Any]) -> Any:
        return self._classes[description.pop("class")](api_key=MASK, **description)


class AnthropicSteps(OpenaiSteps):
    """Anthropic's clients are built in the same way."""

    versions = "anthropic>=0.25"
