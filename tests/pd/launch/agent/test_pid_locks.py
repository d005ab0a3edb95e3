import signal
import sys

import psutil

from pd.launch.agent.pid_locks import PidLocks, end_processes
from tests.support.processes import Process

HOLD = """
import pathlib, signal, sys
from pd.launch.agent.pid_locks import PidLocks
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(PidLocks(pathlib.Path(sys.argv[1])).acquire("decode-0"), flush=True)
signal.pause()
"""


def test_a_lock_has_one_holder_which_is_killed_if_it_will_not_end(tmp_path):
    locks = PidLocks(tmp_path)
    with Process([sys.executable, "-c", HOLD, tmp_path]) as holder:
        holder.expect("True")
        assert not locks.acquire("decode-0")
        assert locks.holders("*") == {"decode-0": psutil.Process(holder.popen.pid)}

        end_processes(locks.holders("*").values(), signal.SIGTERM, wait_s=0.1)
        assert holder.popen.poll() == -signal.SIGKILL
    assert locks.holders("*") == {}
    assert locks.acquire("decode-0")


def test_an_id_that_has_gone_to_another_process_does_not_count(tmp_path):
    with Process([sys.executable, "-c", "import signal; signal.pause()"]) as bystander:
        (tmp_path / "decode-0.pid").write_text(str(bystander.popen.pid))
        (tmp_path / "decode-1.pid").write_text("-1")
        (tmp_path / "decode-2.pid").write_text("")
        assert PidLocks(tmp_path).holders("*") == {}
