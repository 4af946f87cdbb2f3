from clustercal import cli


def test_the_demo_stops_at_a_step_that_fails_and_leaves_the_users_file(tmp_path, capfd):
    edited = tmp_path / "values" / "table1.ini"
    edited.parent.mkdir()
    edited.write_text("mine")
    assert cli.main(["demo", str(tmp_path)]) == 1
    message = capfd.readouterr().err
    assert "table1.ini exists and differs" in message
    assert "The demo stopped at `clustercal init" in message
    assert edited.read_text() == "mine"
    assert not (tmp_path / "catalogs").exists()


def test_the_demo_does_not_replace_a_chain_that_is_not_its_own(tmp_path, capfd):
    chain = tmp_path / "output" / "demo_chain.txt"
    chain.parent.mkdir()
    chain.write_text("mine")
    assert cli.main(["demo", str(tmp_path)]) == 1
    assert "would be overwritten" in capfd.readouterr().err
    assert chain.read_text() == "mine"
