"""The kernel cache never runs stale code, and never stands in the way."""

import os
import subprocess
import sys
import threading

import pytest

from tabpg.lazy import cached_property

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
KERNEL = "from tabpg.jit import kernel\n{imports}\n@kernel\ndef {name}(x):\n    return {body}\n"


def answer(folder, module, first=""):
    script = f"import tabpg; tabpg.__path__.append({str(folder)!r}); {first}\n"
    script += f"from tabpg.{module} import {module}; print({module}(1.0))"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return float(subprocess.check_output([sys.executable, "-c", script], env=environment))


def write(folder, name, body, imports=""):
    (folder / f"{name}.py").write_text(KERNEL.format(name=name, body=body, imports=imports))


def test_an_edit_to_a_callee_in_another_file_is_seen(tmp_path):
    write(tmp_path, "caller", "callee(x) + 1", "from tabpg.callee import callee")
    for factor in (2, 30):
        write(tmp_path, "callee", f"{factor} * x")
        assert answer(tmp_path, "caller") == factor + 1


def test_a_full_disk_gives_the_answer_and_leaves_no_stale_kernel(tmp_path):
    write(tmp_path, "scaled", "2 * x")
    assert answer(tmp_path, "scaled") == 2
    write(tmp_path, "scaled", "30 * x")
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    assert answer(tmp_path, "scaled", full) == 30
    assert answer(tmp_path, "scaled") == 30


def test_two_threads_can_be_inside_one_cached_property():
    both = threading.Barrier(2, timeout=20)

    class Slow:
        @cached_property
        def value(self):
            return both.wait()

    other = threading.Thread(target=lambda: Slow().value)
    other.start()
    slow = Slow()
    assert slow.value == slow.value
    other.join()
