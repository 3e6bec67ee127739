"""For a tracker's plugin that loads as the tracker is imported."""

from tracebench.capture.startup import autolog_if_asked
