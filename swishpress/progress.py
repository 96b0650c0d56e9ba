"""Track a job's stages, to notify a progress listener and to time each stage for the report."""

import time
from collections import defaultdict
from collections.abc import Callable

from pydantic import BaseModel, Field

# `factorizing` and `tuning` alternate during the search, so they share the range that ends at `judging`.
_START_FRACTION_BY_STAGE = {"reading": 0.02, "factorizing": 0.05, "tuning": 0.05, "judging": 0.9, "measuring": 0.95}


class Progress(BaseModel):
    stage: str = Field(description="queued, starting, reading, factorizing, tuning, judging, measuring or done.")
    fraction: float = Field(ge=0, le=1, description="An estimate, which never decreases within one attempt.")
    best_multiplications: int | None = Field(
        default=None,
        exclude_if=lambda value: value is None,
        description="While it runs: the fewest of any model that passed on the validation rows. "
        "The result may have more.",
    )


class StageTracker:
    def __init__(self, listener: Callable[[Progress], None] | None) -> None:
        self._listener = listener
        self._seconds_by_stage: dict[str, float] = defaultdict(float)
        self._stage = "reading"
        self._last_update_time = time.monotonic()
        self._fraction = 0.0
        self._best_multiplications: int | None = None

    def enter_stage(self, stage: str, elapsed_fraction: float = 0, best_multiplications: int | None = None) -> None:
        """Switch to `stage` and notify the listener. `elapsed_fraction` is the used fraction of the search's budget."""
        self._record_elapsed_time()
        self._stage = stage
        self._best_multiplications = best_multiplications or self._best_multiplications
        start_fraction = _START_FRACTION_BY_STAGE[stage]
        search_range = _START_FRACTION_BY_STAGE["judging"] - start_fraction
        self._fraction = max(self._fraction, start_fraction + min(elapsed_fraction, 1) * search_range)
        if self._listener:
            fraction = round(self._fraction, 4)
            self._listener(Progress(stage=stage, fraction=fraction, best_multiplications=self._best_multiplications))

    def get_stage_seconds(self) -> dict[str, float]:
        self._record_elapsed_time()
        return {stage: round(seconds, 3) for stage, seconds in self._seconds_by_stage.items()}

    def _record_elapsed_time(self) -> None:
        now = time.monotonic()
        self._seconds_by_stage[self._stage] += now - self._last_update_time
        self._last_update_time = now
