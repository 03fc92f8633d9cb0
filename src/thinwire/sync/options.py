"""The keywords of `attach` and `register`, checked before anything touches the network."""

import difflib
import hashlib
import math
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from thinwire.compress.rules import RULES, PaperRule, Rule
from thinwire.errors import InputError
from thinwire.route.plan import PATTERNS
from thinwire.route.topology import Topology


@dataclass(frozen=True)
class Options:
    """docs/library.md describes each one."""

    ratio: float | str = "auto"
    pattern: str = "auto"
    weight: float = 1.0
    rule: Rule | str = "entropy"
    schedule: bool = True
    topology: Topology | str | PathLike[str] | None = None
    sync_every: int = 1
    late: bool | str = "auto"
    timeout: float = 60.0
    stall_timeout: float = 1800.0
    insecure: bool = False
    timeline: str | PathLike[str] | None = None

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Options:
        known = [field.name for field in fields(cls)]
        for name in keywords:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1) or known
                raise InputError(f"there is no option {name!r}; try {', '.join(close)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        self._need("ratio", self.ratio == "auto" or _over(self.ratio, 1), "'auto' or at least 1")
        self._need("pattern", self.pattern in ("auto", *PATTERNS), "auto, multicast or merge")
        named = isinstance(self.rule, str) and self.rule in RULES
        made = isinstance(self.rule, Rule) and not isinstance(self.rule, type)
        self._need("rule", named or made, f"{', '.join(RULES)} or a rule object")
        for name in ("weight", "timeout", "stall_timeout"):
            self._need(name, _over(getattr(self, name), 1e-9), "a finite number above 0")
        whole = isinstance(self.sync_every, Integral) and _over(self.sync_every, 1)
        self._need("sync_every", whole, "a whole number, at least 1")
        for name in ("schedule", "insecure"):
            self._need(name, isinstance(getattr(self, name), bool), "True or False")
        self._need(
            "late", self.late == "auto" or isinstance(self.late, bool), "auto, True or False"
        )
        given = isinstance(self.topology, Topology | str | PathLike | None)
        self._need("topology", given, "a file or a Topology")
        if self.timeline is not None:
            named = isinstance(self.timeline, str | PathLike)
            self._need("timeline", named and Path(self.timeline).parent.is_dir(), "in a folder")
        if self.fixed_gamma and self.ratio != "auto":
            raise InputError("PaperRule's gamma sets the ratio: give one or the other")
        self.network  # noqa: B018 - Reads the file now.

    def _need(self, name: str, holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"{name} must be {what}, not {getattr(self, name)!r}")

    @property
    def chosen_rule(self) -> Rule:
        return RULES[self.rule] if isinstance(self.rule, str) else self.rule

    @property
    def fixed_ratio(self) -> float | None:
        return None if isinstance(self.ratio, str) else float(self.ratio)

    @property
    def fixed_gamma(self) -> bool:
        return isinstance(self.rule, PaperRule) and self.rule.gamma is not None

    @property
    def adaptive(self) -> bool:
        """Whether the ratio, and so the result, may depend on timing."""
        return self.ratio == "auto" and not self.fixed_gamma

    @property
    def late_if_sparse(self) -> bool:
        """Whether rounds may become late, where the automatic ratio is high enough to bear it."""
        return self.late == "auto" and self.adaptive and self.schedule and self.sync_every == 1

    @cached_property
    def network(self) -> Topology | None:
        if self.topology is None or isinstance(self.topology, Topology):
            return self.topology
        return Topology.read(self.topology)

    def check_workers(self, workers: int) -> None:
        if self.network is not None and (listed := len(self.network.workers)) != workers:
            raise InputError(f"the topology has {listed} workers, but the run has {workers}")

    def terms(self) -> dict[str, Any]:
        """What must be the same on all ranks."""
        rule, network = self.chosen_rule, self.network
        return {
            "ratio": self.fixed_ratio or self.ratio,
            "rule": f"{type(rule).__name__}({getattr(rule, '__dict__', '') or ''})",
            "topology": network and hashlib.sha256(network.to_toml().encode()).hexdigest()[:8],
            "timeline": self.timeline is not None,
            "sync_every": int(self.sync_every),
            **{name: getattr(self, name) for name in ("pattern", "schedule", "late", "timeout")},
        }


def _over(value: object, least: float) -> bool:
    number = isinstance(value, Real) and not isinstance(value, bool)
    return number and least <= value < math.inf  # type: ignore[operator]
