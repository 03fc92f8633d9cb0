"""Compress a Flower app's traffic in both directions. docs/flower.md is the manual."""

from thinwire.integrations.flower.mod import ThinwireMod
from thinwire.integrations.flower.strategy import ThinwireStrategy

__all__ = ["ThinwireMod", "ThinwireStrategy"]
