"""The manual's commands run, its links lead somewhere, and the wheel is whole."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

import deploytool
from deploytool.cli.main import cli as commands
from tests.builders import ROOT, to_torchscript, trained

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.DOTALL | re.MULTILINE)


def lines(page):
    words = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [each[1:] for each in words if each[:1] == ["deploytool"] and "REFERENCE" not in each]


@pytest.fixture
def project(raw, exported, scenes, tmp_path, monkeypatch):
    """The files that the manual takes a reader to have."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(scenes, "photos", ignore=shutil.ignore_patterns("00001*"))
    shutil.copy(scenes / "instances.json", ".")
    shutil.copy(raw, "model.onnx")
    to_torchscript(trained(), "model.torchscript", _extra_files={"config.txt": '{"shape": [1, 3, 256, 256]}'})
    for name, conf in (("small", 0.5), ("large", 0.3)):
        deploytool.save_predictions(deploytool.predict(exported, "photos", conf=conf), f"{name}.json")


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("page", [page for page in PAGES if lines(page)])
def test_commands(cli, exported, page):
    if page == "audit.md":
        shutil.copy(exported, "model.onnx")
    for name, *arguments in lines(page):
        if any("engine" in word for word in arguments):
            commands.commands[name].make_context(name, arguments)
        else:
            outcome = cli(name, *arguments)
            assert outcome.status == 0, outcome.out + outcome.err


@pytest.mark.usefixtures("project")
def test_python_and_config(cli, tmp_path, capfd):
    exec(*blocks("python.md", "python"), {})
    assert capfd.readouterr().out.startswith("True")
    (tmp_path / "c.toml").write_text(*blocks("config.md", "toml"))
    (tmp_path / "classes.txt").write_text("car\ntruck\nbus")
    assert cli("export", "model.onnx", "--config", "c.toml").status == 0
    assert cli("verify", "model.onnx", "out.onnx", "--config", "c.toml", "--min-boxes", 10).status == 0


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_wheel_works_outside_the_checkout_and_without_torch(raw, scenes, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("deploytool", "plugins"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {path.relative_to(source) for path in (source / "deploytool").rglob("*.*")}
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
    ]
    subprocess.run([*pip, site, source], check=True, capture_output=True)
    assert wanted < {path.relative_to(site) for path in site.rglob("*")}
    assert ((site / "deploytool/plugins/kernel.py").exists(), (site / "plugins").exists()) == (True, False)

    (site / "torch.py").write_text("raise ImportError")
    command = [
        sys.executable,
        site / "bin" / "deploytool",
        "diagnose",
        raw,
        "--images",
        scenes,
        "--html",
        "d.html",
    ]
    subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True, capture_output=True
    )
    assert "strong-duplicate" in (tmp_path / "d.html").read_text("utf-8")
