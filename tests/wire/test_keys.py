import pytest

from pipeline.wire import keys


def test_a_private_key_file_is_made_on_first_use(monkeypatch, tmp_path):
    monkeypatch.delenv("PIPELINE_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    secret, path = keys.shared_secret(), keys.key_file()
    assert len(secret) == 64 and path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]
    path.write_bytes(b"\xef\xbb\xbf" + secret.encode() + b" \r\n")  # as an editor might save it
    assert keys.shared_secret() == secret
    path.chmod(0o644)
    with pytest.raises(PermissionError, match="chmod 600"):
        keys.shared_secret()


@pytest.mark.parametrize("short", ["", "hunter2"])
def test_a_short_key_is_refused(monkeypatch, short):
    monkeypatch.setenv("PIPELINE_KEY", short)
    with pytest.raises(ValueError, match="needs 32 or more"):
        keys.shared_secret()
