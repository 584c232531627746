import pytest


@pytest.fixture(autouse=True)
def profile_file(tmp_path, monkeypatch):
    from tests.tuning.scripted import as_a_new_process

    monkeypatch.setenv("CUPYOPS_PROFILE", str(file := tmp_path / "cache" / "profile.json"))
    as_a_new_process()
    yield file
    as_a_new_process()
