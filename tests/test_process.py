"""The command as a process: signals, full disks, crashes, rivals, and input past the limits."""

import os
import pickle
import resource
import signal
import subprocess
import sys

import pytest

import deploytool
from deploytool.ownership import sealed
from tests.builders import contract_of, edited, parsed, with_metadata

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they rely on Linux's signals and limits")


def started(*arguments, prelude="", limits=(), **options):
    code = f"import os, signal, sys\n{prelude}\nfrom deploytool.cli.main import main; main()"
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        preexec_fn=lambda: [resource.setrlimit(kind, (value, value)) for kind, value in limits],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options,
    )


def finished(*arguments, **options):
    with started(*arguments, **options) as process:
        out, err = process.communicate()
    return process.returncode, out, err


@pytest.fixture
def release(tmp_path):
    """Flags that write two files over earlier ones, which must survive."""
    earlier = {"out.onnx": b"earlier", "config.pbtxt": sealed(b"# its config\n")}
    for name, content in earlier.items():
        (tmp_path / name).write_bytes(content)
    yield ["-o", tmp_path / "out.onnx", "--triton-config", tmp_path / "config.pbtxt", "--no-optimize"]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == earlier


@pytest.mark.parametrize(
    ("name", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGTERM", 130), ("SIGINT", 130)]
)
def test_a_signal_while_writing(raw, release, name, status):
    prelude = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
    prelude += f"os.fsync = lambda _: signal.raise_signal(signal.{name})"
    assert finished("export", raw, *release, prelude=prelude)[0] == status


def test_a_full_disk(raw, release):
    status, _, err = finished("export", raw, *release, limits=[(resource.RLIMIT_FSIZE, 100_000)])
    assert (status, "cannot write" in err) == (2, True)


def test_a_disk_that_fills_up_at_the_second_file(cli, raw, release, monkeypatch):
    room = iter([True, False])
    monkeypatch.setattr(
        os, "fsync", lambda _: next(room) or os.write(os.open("/dev/full", os.O_WRONLY), b"x")
    )
    assert cli("export", raw, *release).refused("config.pbtxt", "No space")


def test_a_read_only_folder(cli, raw, release, monkeypatch):
    monkeypatch.setattr(os, "access", lambda _path, mode: mode != os.W_OK)  # root may write in any
    assert cli("export", raw, *release).refused("not a folder that you may write in")


def test_two_exports_at_once(raw, tmp_path):
    rivals = [started("export", raw, "-o", tmp_path / "out.onnx", "--conf", conf) for conf in ("0.3", "0.4")]
    assert [(each.communicate()[1], each.returncode) for each in rivals] == [("", 0), ("", 0)]
    assert contract_of(tmp_path / "out.onnx")["suppression"]["conf"] in (0.3, 0.4)
    assert [path.name for path in tmp_path.iterdir()] == ["out.onnx"]


@pytest.mark.parametrize(
    "crash", ["sys.exit(0)", "sys.exit(1)", "ctypes.CDLL(None).exit(0)", "ctypes.CDLL(None).exit(1)"]
)
def test_a_crash_has_no_verdict(crash):
    prelude = f"import ctypes, deploytool; deploytool.inspect = lambda *_, **__: {crash}"
    assert finished("inspect", "m.onnx", prelude=prelude)[0] == 4


def test_logs_that_cannot_be_written():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert finished("--help", stdout=full)[0] == 2
        assert finished("export", stderr=full)[0] == 2


def test_a_log_without_colours_or_unicode(raw):
    environment = os.environ | {"NO_COLOR": "1", "FORCE_COLOR": "1", "PYTHONIOENCODING": "ascii"}
    status, out, _ = finished("inspect", raw, "--names", "猫,b,c", env=environment)
    assert (status, r"\u732b" in out, "missing" in out, "31m" in out) == (0, True, True, False)


def test_shell_completion():
    words = {
        "_DEPLOYTOOL_COMPLETE": "bash_complete",
        "COMP_WORDS": "deploytool tune --min-p",
        "COMP_CWORD": "2",
    }
    assert finished(env=os.environ | words)[1].split() == ["plain,--min-precision"]


def test_input_past_the_limits_is_refused_in_little_memory(raw, exported, scenes, tmp_path):
    def sparse(name, size):
        with (tmp_path / name).open("wb") as file:
            file.write(b"\x08\x08")
            file.truncate(size)
        return tmp_path / name

    def enormous(model):
        model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 2**31

    laughs = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    (tmp_path / "data.yaml").write_text(laughs + "nc: *a12")
    bomb = """g (float[1,3,32,32] x) => (float[a,b,c] y) {
        s = Constant<value_ints=[9999,9999,9999]>() y = ConstantOfShape(s) }"""
    cases = [
        (["inspect", sparse("m.onnx", 2**32)], "limit"),
        (["inspect", raw, "--config", sparse("c.toml", 2**31)], "limit"),
        (["inspect", raw, "--config", "/dev/zero"], "limit"),
        (["predict", raw, "--images", sparse("a.png", 2**32)], "limit"),
        (["diagnose", sparse("r.json", 2**32)], "limit"),
        (["tune", raw, "--images", scenes, "--labels", tmp_path / "data.yaml"], "not a YOLO dataset"),
        (["inspect", raw, "--input-shape", "99999,3,256,256"], "16384"),
        (["inspect", raw, "--input-shape", "16000,3,256,256"], "values"),
        (["inspect", edited(raw, tmp_path / "wide.onnx", enormous)], "values"),
        (
            [
                "inspect",
                edited(
                    exported, tmp_path / "long.onnx", with_metadata(**{"deploytool.contract": " " * 2**24})
                ),
            ],
            "characters",
        ),
        (["export", raw, "-o", tmp_path / "out.onnx", "--max-candidates", 10**9], "100000"),
        (["export", parsed(tmp_path / "bomb.onnx", bomb), "-o", tmp_path / "out.onnx"], "alloc"),
    ]
    commands = [list(map(str, arguments)) for arguments, _ in cases]
    prelude = "from deploytool.cli.main import run\n"
    prelude += f"for each in {commands}: print(run(each), end='\\0', file=sys.stderr)"
    *reports, _ = finished("--version", prelude=prelude, limits=[(resource.RLIMIT_DATA, 2**30)])[2].split(
        "\0"
    )
    for report, (_, phrase) in zip(reports, cases, strict=True):
        assert (report[-1] in "23", phrase in report) == (True, True), report


def test_an_error_comes_back_whole_from_another_process():
    error = pickle.loads(pickle.dumps(deploytool.InputError("what", "why", hint="how")))
    assert (type(error), error.details, str(error)) == (
        deploytool.InputError,
        ("why",),
        "what\n  why\n  try: how",
    )
