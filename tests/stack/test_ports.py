import subprocess
import sys

from skillyard.stack.ports import free_port


def test_another_process_does_not_pick_a_port_that_is_yet_to_be_bound():
    ours = free_port()
    # It tries ours first, and then chooses freely.
    code = f"""
import secrets
from skillyard.stack.ports import free_port

secrets.choice = lambda ports, choose=secrets.choice: {ours} if {ours} in ports else choose(ports)
print(free_port())
"""
    assert int(subprocess.check_output([sys.executable, "-c", code])) != ours
    assert free_port(preferred=ours) == ours
