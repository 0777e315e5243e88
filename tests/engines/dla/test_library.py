import pytest

from engines.core.errors import DeviceUnavailable
from engines.dla import library


def load(file_name, functions=(), **options):
    return library.Library(
        file_name, remedy="Install it.", statuses={}, functions=dict.fromkeys(functions, ()), **options
    )


def test_a_missing_library_is_named_with_its_remedy():
    with pytest.raises(DeviceUnavailable, match=r"libabsent\.so\.1 was not found.* Install it\."):
        load("libabsent.so.1")


def test_an_empty_library_is_told_from_a_missing_one(tmp_path, monkeypatch):
    (tmp_path / "libempty.so.1").touch()
    monkeypatch.setattr(library, "JETPACK_FOLDERS", ("/nonexistent", tmp_path))
    with pytest.raises(DeviceUnavailable, match=r"cannot be loaded \(.*libempty\.so\.1: file too short"):
        load("libempty.so.1")


def test_only_optional_functions_may_be_missing():
    assert not hasattr(load("libc.so.6", ["newer"], optional=["newer"]), "newer")
    with pytest.raises(DeviceUnavailable, match="has no function newer"):
        load("libc.so.6", ["newer"])
