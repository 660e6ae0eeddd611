def test_backup_creates_directory_for_trailing_slash(store, pulse, tmp_path):
    assert pulse("db", "backup", f"{tmp_path}/nas/pulse/").returncode == 0
    assert len(list(tmp_path.glob("nas/pulse/pulse-*.db"))) == 1
