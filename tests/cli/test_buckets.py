import pytest

import jaxckpt
from tests.cli.commands import cli, cli_json, make_run
from tests.storage import servers


@pytest.mark.slow
def test_the_commands_work_from_a_bucket_to_a_bucket(tmp_path, monkeypatch):
    with servers.moto(tmp_path) as server:
        server.use(monkeypatch, server.scheme)
        bucket = f"{server.scheme}://{server.new_bucket()}"
        run = make_run(f"{bucket}/run")
        assert [each["best"] for each in cli_json("ls", run)["steps"]] == [False, True, False]
        for name, *flags in (
            ["copy"],
            ["one.safetensors"],
            ["orbax", "--to", "orbax"],
            ["set", "--max_file_size", 200],
        ):
            cli("convert", run, f"{bucket}/{name}", *flags)
            cli("diff", run, f"{bucket}/{name}", "--only", "params")
        cli("average", run, "-o", f"{bucket}/mean")
        cli("diff", run, f"{bucket}/mean", "--step_a", 20, "--only", "params")
        cli("rewind", run, 20, "--yes")
        cli("prune", run, "--keep_last", 1, "--yes")
        assert jaxckpt.steps(run) == [20] and cli_json("verify", run)["unfinished"] == []
