"""Compress a Flower app's traffic in both directions. docs/flower.md is the manual."""

from thinwire.errors import require_extra
lazy from thinwire.integrations.flower.mod import ThinwireMod
lazy from thinwire.integrations.flower.strategy import ThinwireStrategy

require_extra("flower", "flwr")

__all__ = ["ThinwireMod", "ThinwireStrategy"]
