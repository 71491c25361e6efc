"""The report of `qsample verify`: each measurement, and whether it is within its limit."""

import json
import math
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Check:
    name: str
    value: float
    at_most: float | None = None
    at_least: float | None = None  # with neither, the value is only reported

    @property
    def passed(self) -> bool:
        low, high = self.at_least, self.at_most
        return (
            not math.isnan(self.value) and (low is None or self.value >= low) and (high is None or self.value <= high)
        )


@dataclass
class Report:
    bundle: str
    backend: str
    graph: str  # the file whose operators are listed
    operators: list[str]
    checks: list[Check] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def as_json(self) -> str:
        checks = [
            asdict(check) | {"value": check.value if math.isfinite(check.value) else None, "passed": check.passed}
            for check in self.checks
        ]
        return json.dumps(asdict(self) | {"checks": checks, "passed": self.passed})

    def as_table(self) -> str:
        width = max(len(check.name) for check in self.checks)
        lines = [f"{self.bundle} on {self.backend}", ""]
        for check in self.checks:
            bounds = [f"{sign} {x:g}" for sign, x in (("<=", check.at_most), (">=", check.at_least)) if x is not None]
            verdict = "FAIL" if not check.passed else "ok" if bounds else ""
            lines.append(f"{check.name:{width}}  {check.value:>9.4g}  {''.join(bounds):9}  {verdict}".rstrip())
        operators = f"{self.graph} needs: {', '.join(self.operators)}"
        return "\n".join([*lines, "", *self.notes, operators, "", "PASSED" if self.passed else "FAILED"])
