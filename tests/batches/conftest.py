import pytest


@pytest.fixture
def lab(build, monkeypatch):
    lab = build(1)
    monkeypatch.chdir(lab.folder)
    return lab
