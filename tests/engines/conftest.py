"""Fixtures for the two implementations of pre- and post-processing."""

import shutil

import pytest

from engines.images import kernels


@pytest.fixture
def library():
    if kernels.absence() and not shutil.which("cc"):
        pytest.skip("needs the compiled kernels, and so a C compiler")
    assert kernels.absence() is None
    return kernels.library()


@pytest.fixture(params=["compiled", "numpy"])
def each_path(request, monkeypatch):
    if request.param == "compiled":
        request.getfixturevalue("library")
    else:
        monkeypatch.setattr(kernels, "library", lambda: None)
