"""For a tracker's plugin that loads as the tracker is imported."""

from tracebench.startup import autolog_if_asked
