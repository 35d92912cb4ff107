import runpy
import sys

import pytest

import tabpg


@pytest.fixture
def audit_source(tmp_path, monkeypatch):
    """Audit a script's text, as `python script.py ARGUMENTS` would run it in an empty folder."""

    def audit(source, *arguments, **options):
        path = tmp_path / "script.py"
        path.write_text(source, encoding="utf-8")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [str(path), *arguments])
        return tabpg.audit(lambda: runpy.run_path(str(path), run_name="__main__"), **options)

    return audit
