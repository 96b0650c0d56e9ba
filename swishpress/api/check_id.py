"""The structured identity of a check or a metric, and its string form in reports."""

from dataclasses import dataclass
from typing import Literal

Scope = Literal["slices", "segments", "batches"]
_SCOPES: tuple[Scope, ...] = ("slices", "segments", "batches")


@dataclass(frozen=True)
class CheckId:
    """Formatted as `[scope:]metric[@argument][:subject]`, as in `slices:rmse:price` or `recall@0.1`.

    Attributes:
        subject: The label or output column, if the model has more than one. It may contain colons.
        argument: The metric's threshold or count, as the user wrote it.
        scope: Set if the check covers the worst slice or segment, or includes the effect of a row's batch.
    """

    metric: str
    subject: str | None = None
    argument: str | None = None
    scope: Scope | None = None

    @classmethod
    def from_string(cls, text: str) -> "CheckId":
        scope = next((scope for scope in _SCOPES if text.startswith(f"{scope}:")), None)
        if scope:
            text = text.removeprefix(f"{scope}:")
        name, has_subject, subject = text.partition(":")
        metric, _, argument = name.partition("@")
        return cls(metric, subject if has_subject else None, argument or None, scope)

    def __str__(self) -> str:
        name = self.metric if self.argument is None else f"{self.metric}@{self.argument}"
        return ":".join(part for part in (self.scope, name, self.subject) if part is not None)
