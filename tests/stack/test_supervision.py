import os
import re

from skillyard.stack import supervision
from skillyard.stack.parts import Part
from skillyard.testing.cluster import wait_until
from support.processes import descendants, survivors


class Script(Part):
    def __init__(self, folder, script):
        super().__init__("script", folder / "script.log")
        self.script = script

    def spawn(self):
        self._launch(["/bin/sh", "-c", self.script], os.environ)


def test_a_part_that_keeps_dying_is_restarted_after_longer_and_longer_pauses(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(supervision, "LONGEST_PAUSE_SECONDS", 0.04)
    supervisor, part = supervision.Supervision(tmp_path / "stack.log"), Script(tmp_path, "echo ran; exit 3")
    supervisor.spawn(part)
    supervisor.keep_running()
    wait_until(lambda: part.log().count("ran") >= 5)
    supervisor.stop()

    pauses = re.findall(r"status 3. Restarting in (\S+) s", supervisor.log_file.read_text())
    assert pauses[:4] == ["0.01", "0.02", "0.04", "0.04"]


def test_a_part_that_will_not_stop_is_killed_with_all_that_it_started(tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "STOP_SECONDS", 0.2)
    supervisor = supervision.Supervision(tmp_path / "stack.log")
    part = Script(tmp_path, "trap '' TERM; sleep 100 & echo ready; wait")
    supervisor.spawn(part)
    wait_until(lambda: "ready" in part.log())
    children = descendants(part.pid)
    supervisor.stop()

    assert children and not part.is_running
    wait_until(lambda: not survivors(children))
