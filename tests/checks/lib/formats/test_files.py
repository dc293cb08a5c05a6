from fleetcheck.checks.lib.formats.files import list_files


def test_folders_that_link_to_each_other_are_listed_once(tmp_path):
    folders = [tmp_path / f"d{number:02}" for number in range(40)]
    for folder in folders:
        folder.mkdir()
        (folder / "file").touch()
        (folder / "up").symlink_to(tmp_path)
        for other in folders:
            (folder / other.name).symlink_to(other)
    (tmp_path / "self").symlink_to(".")
    assert list_files(tmp_path) == [f"{folder.name}/file" for folder in folders]


def test_two_components_may_be_links_to_one_folder(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "config.json").touch()
    (model := tmp_path / "model").mkdir()
    for name in ("encoder", "encoder_2"):
        (model / name).symlink_to(shared)
    assert list_files(model) == ["encoder/config.json", "encoder_2/config.json"]
