"""The command line as a process, and the files of options that it reads."""

import contextlib
import os
import pty
import subprocess
import sys

import pytest

from deploytool.data.names import read_names
from tests.builders import ROOT, contract_of

DEPLOYTOOL = [sys.executable, "-m", "deploytool"]


def modules_loaded_by(*arguments):
    code = (
        "import sys; from deploytool.cli.main import run; assert not run(sys.argv[1:]); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    return set(done.stdout.splitlines()[-1].split())


def test_heavy_modules_load_only_where_needed(raw, tmp_path):
    assert not modules_loaded_by("--help") & {"numpy", "onnx", "pydantic", "rich"}
    assert not modules_loaded_by("export", raw, "-o", tmp_path / "out.onnx") & {"torch", "scipy", "cv2"}
    assert not modules_loaded_by("inspect", raw) & {"torch", "scipy", "cv2"}


def test_a_terminal_gets_a_progress_bar_that_stays_out_of_the_results(raw, exported, scenes):
    ours, theirs = pty.openpty()
    command = [*DEPLOYTOOL, "verify", raw, exported, "--images", scenes]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
        results = process.stdout.read()
    os.close(ours)
    assert (process.returncode, b"18/18" in shown, b"\x1b" in results) == (0, True, False)


def test_usage_errors_are_status_2(cli):
    assert [cli(*arguments).status for arguments in ([], ["frobnicate"], ["export"], ["--version"])] == [
        2,
        2,
        2,
        0,
    ]


def test_flags_win_over_a_table_and_a_table_over_the_top(cli, raw, tmp_path):
    (tmp_path / "names.txt").write_text("a\nb\nc\n")
    text = 'conf = 0.3\niou = 0.3\nmax_det = "7"\nnames = "names.txt"\nmin-boxes = 5\nagnostic = true\n'
    (tmp_path / "c.toml").write_text(
        text + '[export]\niou = 0.6\noutput = "out.onnx"\n', "utf-8-sig", newline="\r\n"
    )
    assert cli("export", raw, "--config", tmp_path / "c.toml", "--conf", 0.4, "--no-agnostic").status == 0
    contract = contract_of(tmp_path / "out.onnx")
    assert {"conf": 0.4, "iou": 0.6, "max_det": 7, "agnostic": False}.items() < contract[
        "suppression"
    ].items()
    assert contract["names"] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("max-dets = 3", "try: max-det"),
        ("[verify]\nminboxes = 3", "try: min-boxes"),
        ("conf = 0,3", "not valid TOML"),
        ("max-det = 2.5", "not a valid integer"),
        ("max-det = 2\nmax_det = 3", "twice"),
        ("conf = 2", "--conf"),
        ('[names]\n0 = "a"', "has a table"),
        ('names = ["crane, bird", "b"]', "2 class names"),
    ],
)
def test_a_wrong_config(cli, raw, tmp_path, text, phrase):
    (tmp_path / "c.toml").write_text(text)
    outcome = cli("export", raw, "-o", tmp_path / "out.onnx", "--config", tmp_path / "c.toml")
    assert (outcome.status, phrase in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffno\r\ntraffic light \r\n\r\n007\r\n"),
        ("data.yaml", "nc: 3\nnames:\n  1: traffic light\n  0: no\n  2: 007\n"),
        ("data.yml", "names: [no, 'traffic light', 007]"),
        ("a.json", '["no", "traffic light", "007"]'),
        ("b.json", '{\n\t"0": "no",\n\t"1": "traffic light",\n\t"2": "007"\n}'),
    ],
)
def test_names_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_names(str(tmp_path / name)) == ("no", "traffic light", "007")


def test_the_demo(tmp_path):
    if sys.prefix != str(ROOT / ".venv"):
        pytest.skip("the demo would install an environment of its own")
    done = subprocess.run([ROOT / "scripts" / "demo", tmp_path], capture_output=True, text=True, check=True)
    assert "PASS" in done.stdout
    assert os.path.getsize(done.stdout.split("Before and after: ")[1].strip()) > 10_000  # noqa: PTH202


def test_only_its_own_table_sets_the_precision_of_verify(cli, raw, exported, scenes, tmp_path):
    def precision(text):
        (tmp_path / "c.toml").write_text(text)
        outcome = cli("verify", raw, exported, "--images", scenes, "--config", tmp_path / "c.toml", "--json")
        return outcome.json["comparisons"][0]["precision"]

    assert precision('precision = "fp16"') == "fp32"
    assert precision('precision = "fp16"\n[verify]\nprecision = "int8"') == "int8"


def test_the_config_is_not_overwritten(cli, raw, scenes, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text("conf = 0.3")
    for command in (["export"], ["predict", "--images", scenes, "--format", "coco"]):
        assert cli(*command, raw, "-o", config, "--config", config).refused("overwrite an input")
    assert config.read_text() == "conf = 0.3"
