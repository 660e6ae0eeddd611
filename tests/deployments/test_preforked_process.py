import subprocess
import sys

import psutil
import pytest

from support.polling import wait_until

PARENT = """
import os, queue, sys
from pathlib import Path
from prefect_pulse.utils.child_process import ChildProcess
from prefect_pulse.utils.preforked_process import PreforkedProcess

os.environ["PARENT_ONLY"] = "secret"
lines = queue.Queue()
child = ChildProcess(
    "child", "argument", env={"NAME": "value"}, cwd=Path("directory"), preforked=PreforkedProcess(),
    on_line=lambda line: lines.put(line) or True,
)
print(lines.get(), lines.get(), sep="\\n", flush=True)
if sys.argv[1] == "crash":
    os._exit(0)
child.stop()
print(child.exit_description)
"""
CHILD = """
import os, sys, time
from prefect_pulse.utils.child_process import exit_with_parent

exit_with_parent()
print(sys.argv[1:], dict(os.environ), os.path.basename(os.getcwd()), os.getpgid(0) == os.getpid())
print(os.getpid(), flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("parent_end", ["stop", "crash"])
def test_forked_child_gets_its_own_environment_and_exits_with_parent(tmp_path, parent_end):
    (tmp_path / "directory").mkdir()
    (tmp_path / "child.py").write_text(CHILD)
    (tmp_path / "parent.py").write_text(PARENT)
    command = [sys.executable, tmp_path / "parent.py", parent_end]
    description, pid, *rest = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    assert description == "['argument'] {'NAME': 'value'} directory True"
    assert rest == (["was ended by signal 15"] if parent_end == "stop" else [])
    wait_until(lambda: not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == "zombie")
