import itertools
import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from aiohttp import web

from pd.bench import servers
from pd.bench.command import main
from pd.errors import StartupError
from tests.pd.bench.scripted import Scripted, forever, obey, saying
from tests.support.processes import PD, Process, wait_until

VERSION_1 = Path(__file__).with_name("version_1.json")
SMALL = ["--requests", "2", "--prompt-tokens", "20", "--output-tokens", "3", "--output", "out.json"]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def saved():
    return json.loads(Path("out.json").read_text())


def lines(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_results_of_version_1_still_open_and_give_the_figures_worked_out_by_hand(capsys):
    main(["--show", str(VERSION_1)])
    printed = lines(capsys)
    assert printed[printed.index("At 2 requests/s old") + 1 :] == [
        *("requests 3", "met 33.3%", "errors 1", "short replies 0"),
        *("first token, mean ms 200.0", "p50 100.0", "p90 300.0", "p99 300.0", "max 300.0"),
        *("gap between tokens, mean ms 20.0", "p50 10.0", "p90 60.0", "p99 60.0", "max 60.0"),
        *("requests/s 1", "prompt tokens/s 10.0", "output tokens/s 4.0", "prompt tokens cached 25.0%"),
        *("", "old: 1 failed with: the stream was cut short"),
    ]


def test_runs_of_one_workload_are_shown_and_plotted_together_with_labels_as_plain_text(capsys):
    Path("new.json").write_text(VERSION_1.read_text().replace('"old"', r'"_[red]$\\x$\u001b"'))
    main(["--show", str(VERSION_1), "new.json", "--plot", "both.svg"])
    assert r"At 2 requests/s old _[red]$\x$?" in lines(capsys)
    assert r"_[red]$\x$?" in Path("both.svg").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2 of the format"),
        ("pd-bench", "other", "holds no results of pd bench"),
        ('"duration_s": 2', '"duration_s": "long"', "is damaged at servers.0.trials.0.duration_s"),
        ('"seed": 0', '"seed": 1', "has another workload"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(old, new, message):
    Path("new.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(StartupError, match=message):
        main(["--show", str(VERSION_1), "new.json"])


def test_servers_take_turns_at_the_same_requests_and_no_prompt_opens_like_another(capsys):
    order = []

    def noting(label):
        return lambda body: order.append(label) or obey(body)

    with Scripted(noting("a")) as first, Scripted(noting("b")) as second:
        main([f"a={first.url}", *SMALL, "--concurrency", "1,2", "--rounds", "2", f"b={second.url}"])
    assert "".join(order) == "aabbaabb" + "bbaabbaa"

    prompts = [tuple(body["prompt"]) for body in first.bodies + second.bodies]
    assert len({prompt[:8] for prompt in prompts}) == 16
    assert len({prompt[8:] for prompt in prompts}) == 2

    printed = lines(capsys)
    assert printed[printed.index("At concurrency 2 a b") + 1] == "requests 4 4"
    main(["--show", "out.json"])
    assert lines(capsys) == printed


def test_the_search_saves_each_trial_and_counts_failures_as_misses(capsys):
    trials_on_disk = []

    def script(body):
        trials_on_disk.append(len(saved()["servers"][0]["trials"]))
        return saying(web.Response(status=503))(body) if trials_on_disk[-1] in (2, 4) else obey(body)

    with Scripted(script) as server:
        search = ["--goodput", "--rate", "100", "--precision", "20", "--ttft-ms", "60000"]
        main([server.url, *SMALL, *search, "--plot", "out.png"])

    rates = [trial["load"]["rate"] for trial in saved()["servers"][0]["trials"]]
    assert rates == pytest.approx([100, 200, 400, 200 * 2**0.5, 200 * 2**0.75])
    assert [count for count, _ in itertools.groupby(trials_on_disk)] == [0, 1, 2, 3, 4]
    assert "requests/s 282.8" in lines(capsys)
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("ttft_ms", "goodput"), [("60000", "at least 200"), ("0.001", "under 50")])
def test_a_search_that_finds_only_one_bound_says_so(ttft_ms, goodput, capsys):
    with Scripted() as server:
        main([server.url, *SMALL, "--goodput", "--rate", "100", "--max-trials", "2", "--ttft-ms", ttft_ms])
    assert f"requests/s {goodput}" in lines(capsys)


def test_a_server_that_dies_gets_no_more_trials_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(servers, "IDLE_POLL_S", 0)

    async def die(_):
        await dying.stop_listening()
        yield None

    with Scripted(die) as dying, Scripted() as other, pytest.raises(StartupError, match="'a' stopped answering"):
        main([f"a={dying.url}", other.url, *SMALL, "--rounds", "2"])
    assert [len(server["trials"]) for server in saved()["servers"]] == [1, 2]


def test_ctrl_c_saves_and_prints_what_there_is():
    async def script(body):
        if len(server.bodies) > 1:
            await forever()
        async for chunk in obey(body):
            yield chunk

    with Scripted(script) as server, Process([PD, "bench", server.url, *SMALL]) as process:
        wait_until(lambda: len(server.bodies) == 2)
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(60) == 130
        assert "results so far" in process.log

    [trial] = saved()["servers"][0]["trials"]
    assert (saved()["is_complete"], trial["outcome"]) == (False, "interrupted")
    assert [request["status"] for request in trial["requests"]] == ["ok", "cancelled"]


@pytest.mark.parametrize(
    ("login", "flags", "variable", "header"),
    [
        ("", ["--api-key", "sesame"], "", "Bearer sesame"),
        ("", ["--api-key=sesame"], "other", "Bearer sesame"),
        ("", [], "sesame,other", "Bearer sesame"),
        ("me:sesame@", [], "", "Basic bWU6c2VzYW1l"),
    ],
)
def test_a_secret_is_sent_but_never_shown_or_saved(login, flags, variable, header, monkeypatch, capsys):
    monkeypatch.setenv("PD_API_KEY", variable)
    with Scripted(key=header) as server:
        main([server.url.replace("//", f"//{login}"), *flags, *SMALL])
    assert "sesame" not in Path("out.json").read_text() + "".join(capsys.readouterr())
    assert saved()["command"][-len(SMALL) :] == SMALL


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "old.json"], "old.json exists"),
        (["--output", "missing/out.json"], "cannot write missing/out.json"),
        (["--output", ".", "--overwrite"], "is not a plain file"),
        (["--output", "old.json", "--trace", "old.json", "--overwrite"], "is named twice"),
        (["--plot", "out.doc"], "must end in .png"),
        (["--plot", "out.png"], "needs matplotlib; run: .* pip install matplotlib"),
        ([], "give its key with --api-key"),
    ],
)
def test_what_would_spoil_a_run_is_refused_before_it(flags, message, monkeypatch, directory):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "pd.bench.plot", raising=False)
    Path("old.json").write_text("precious")
    with Scripted(key="Bearer sesame") as server, pytest.raises(StartupError, match=message):
        main([server.url, *flags])
    assert {path.name: path.read_text() for path in directory.iterdir()} == {"old.json": "precious"}


def test_results_whose_directory_vanishes_are_saved_elsewhere(monkeypatch, directory, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    Path("doomed").mkdir()
    with Scripted(lambda body: shutil.rmtree("doomed", ignore_errors=True) or obey(body)) as server:
        main([server.url, *SMALL, "--output", "doomed/out.json"])
    [spare] = directory.iterdir()
    assert json.loads(spare.read_text())["is_complete"]
    assert f"Saved the results in {spare}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate nan", "'nan' is not a number from"),
        ("--percent 0.9", "'0.9' is not a number from 2 to 100"),
        ("--rate 1 --concurrency 2", "--concurrency does not go with --rate"),
        ("--trace t --turns 2", "--turns does not go with --trace"),
        ("--goodput", "--goodput needs a target"),
        ("--model a --model b", "give --model once, or once for each URL"),
        ("--show out.json", "--show goes only with"),
        ("--key=sesame", "unknown argument: --key;"),
    ],
)
def test_a_mistake_in_the_flags_gets_one_line(flags, message, capsys):
    with Scripted() as server, pytest.raises(SystemExit):
        main([server.url, *flags.split()])
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
