"""What should become of a call, with no database, locks or clocks."""

from dataclasses import dataclass, field

ATTEMPTS = 2
OPEN = ("queued", "running", "waiting", "awaiting_approval")


@dataclass(eq=False)
class ModelCall:
    effects: str
    status: str
    parent: "ModelCall | None" = None
    children: list = field(default_factory=list, repr=False)
    claims: int = 0
    attempts: int = 0
    is_due: bool = True
    resumes: bool = False
    is_acting: bool = False  # its code may be running
    was_cut_off: bool = False
    was_cut_off_before: bool = False  # by an attempt before its latest claim's
    is_unreported: bool = False  # its latest claim's worker has not said how it ended
    may_be_running: bool = False
    unknown_child: "ModelCall | None" = None

    @property
    def is_open(self):
        return self.status in OPEN

    def is_held_by(self, claim):
        return self.status == "running" and self.claims == claim

    def descendants(self):
        return [each for child in self.children for each in (child, *child.descendants())]

    def claim(self):
        if self.status != "queued" or not self.is_due:
            return False
        self.status, self.claims, self.attempts = (
            "running",
            self.claims + 1,
            self.attempts + (not self.resumes),
        )
        self.resumes, self.is_acting, self.is_unreported, self.may_be_running = False, True, True, True
        self.was_cut_off_before = self.was_cut_off
        return True

    def suspend(self):
        self.may_be_running = self.is_unreported = False
        self.status = "waiting" if any(child.is_open for child in self.children) else "queued"
        self.resumes, self.is_acting = True, False

    def report(self, claim, ending, child=None):
        """`ending` is succeeded, failed, outcome_unknown (a child's), retry, exception or crash."""
        if self.is_held_by(claim):
            is_in_doubt = self.effects != "none" and self.was_cut_off
            self._conclude(ending)
            self.unknown_child = child if ending == "outcome_unknown" and not is_in_doubt else None
        elif (self.status, self.claims, self.is_unreported) == ("outcome_unknown", claim, True):
            self.was_cut_off = self.was_cut_off_before  # This attempt was given up for lost, and was not.
            status = self._verdict(ending)
            if status in ("succeeded", "failed"):
                self.settle(status)
            elif status == "queued" and self.effects == "once":
                self.settle("failed")
        if self.claims == claim and not self.is_open:
            self.is_unreported = self.may_be_running = False

    def lose_worker(self):
        self._conclude("crash" if self.is_acting else "retry")

    def stop(self, status):
        """From outside: cancelled, rejected by a person, or failed at its deadline."""
        is_in_doubt = self.effects != "none" and (self.is_acting or self.was_cut_off or self.resumes)
        self._end(
            "outcome_unknown" if is_in_doubt else status, "failed" if status == "failed" else "cancelled"
        )

    def resolve(self, happened):
        unknown_below = any(each.status == "outcome_unknown" for each in self.descendants())
        if self.status != "outcome_unknown" or unknown_below or (not happened and self.may_be_running):
            return False
        self.settle("succeeded" if happened else "failed")
        return True

    def settle(self, status):
        self.status = status
        if self.parent and self.parent.status == "outcome_unknown" and self.parent.unknown_child is self:
            self.parent.settle("failed")

    def _verdict(self, ending):
        is_in_doubt = self.effects != "none" and self._cuts_off(ending)
        if ending not in ("retry", "exception", "crash"):
            return "outcome_unknown" if ending == "failed" and is_in_doubt else ending
        if self.effects == "once" and ending != "retry":
            return "outcome_unknown"
        if self.attempts < ATTEMPTS:
            return "queued"
        return "outcome_unknown" if is_in_doubt else "failed"

    def _cuts_off(self, ending):
        return self.was_cut_off or ending in ("exception", "crash")

    def _conclude(self, ending):
        if (status := self._verdict(ending)) == "queued":
            self.was_cut_off = self._cuts_off(ending)
            self.status, self.is_due, self.is_acting = "queued", False, False
        else:
            self._end(status)

    def _end(self, status, of_children="cancelled"):
        self.status, self.is_acting = status, False
        for child in self.children:
            if child.is_open:
                child.stop(of_children)
        parent = self.parent
        if parent and parent.status == "waiting" and not any(each.is_open for each in parent.children):
            parent.status = "queued"
