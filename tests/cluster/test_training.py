"""`stretto train` across hosts gives the numbers of one host."""

from train_support import Setting, disagreements, make_model, make_text, one_process, read_outcome


def test_training_from_a_hostfile(cluster, stretto, tmp_path):
    make_model(tmp_path / "model")
    text = make_text(tmp_path / "train.txt", 23 * 16 + 9, seed=1)
    setting = Setting(tmp_path / "model", text, optimizer="sgd", lr=0.1)
    (tmp_path / "hostfile").write_text("b slots=2\na\nc:1\n")

    def train(out, *where):
        # Hosts would divide their cores differently, and threads change the last bits.
        flags = [*setting.flags(), "--threads", 1, "--trace", "--out", out]
        result = cluster.hosts[0].run(stretto, "train", *where, *flags, cwd=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        return read_outcome(tmp_path / out)

    across, here = train("across", "--hostfile", "hostfile"), train("here", "-n", 4)
    assert [step["loss"] for step in across.metrics] == [step["loss"] for step in here.metrics]
    assert disagreements(across, one_process(setting)) == set()
    log = (tmp_path / "across/logs/rank-0.log").read_text()
    assert "transport: UCX over TCP and shared memory; 3 hosts" in log
    assert (tmp_path / "across/trace.json").read_text().count('"step 20"') == 4
    assert len(list((tmp_path / "across" / "logs").iterdir())) == 4
