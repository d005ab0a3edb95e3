"""Real child processes, and the socket that ties each to its parent."""

import signal
import sys

from tests.support.processes import Process, has_ended, wait_until
from wire.process import ChildProcess

CHILD = "from wire.process import take_parent_socket; parent = take_parent_socket()\n"


def test_a_child_sees_its_socket_close_when_its_parent_is_killed():
    parent = f"""
import signal, sys
from wire.process import ChildProcess
child = ChildProcess([sys.executable, "-c", {CHILD + "parent.recv(1)"!r}], start_new_session=True)
print("child", child.pid, flush=True)
signal.pause()
"""
    with Process([sys.executable, "-c", parent]) as process:
        pid = int(process.expect(r"child (\d+)\n")[1])
        assert not has_ended(pid)
    wait_until(lambda: has_ended(pid))


def test_a_grandchild_does_not_keep_the_socket_open():
    child = ChildProcess([sys.executable, "-c", CHILD + "import os; os.system('echo leaked >&0 2>/dev/null')"])
    with child.socket:
        assert child.socket.recv(100) == b""
    assert child.wait() == 0


def test_a_child_that_ignores_sigterm_outlasts_terminate_but_not_kill():
    program = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); parent.send(b'!'); parent.recv(1)"
    child = ChildProcess([sys.executable, "-c", CHILD + program])
    with child.socket:
        assert child.socket.recv(1) == b"!"
        child.terminate(wait_s=0.05)
        assert child.poll() is None
        child.kill()
        assert child.wait() == -signal.SIGKILL
