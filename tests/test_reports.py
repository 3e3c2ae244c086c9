"""The reports of `verify`, read by the tools that will read them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import numpy as np
import pytest
import yaml
from markdown_it import MarkdownIt

import deploytool
from deploytool.reports.documents import schema_of, to_json
from tests.builders import ROOT, contract_of, edited, to_torchscript, trained, with_contract
from tests.test_verify import tampered

NAMES = [
    '<img src=x onerror="document.title=1">',
    "[a](b) | *c* `d` @all",
    "]]>&amp;\x1b https://example.com",
]


@pytest.fixture(scope="module")
def verdict(raw, scenes, tmp_path_factory):
    """One candidate passes, one has another threshold, and one returns NaN. Every name is awkward."""
    folder = tmp_path_factory.mktemp("reports")
    (folder / "images").mkdir()
    for index, image in enumerate(sorted(scenes.glob("*.png"))):
        shutil.copy(image, folder / "images" / f"<b>{index} & é\x01|_x_.png")
    good = deploytool.export(raw, folder / "good.onnx", names=NAMES).path
    strict = deploytool.export(raw, folder / "<i>strict.onnx", conf=0.8).path
    edited(strict, strict, with_contract(contract_of(good)))
    broken = edited(good, folder / "nan.onnx", tampered("det_boxes", "Mul", np.float32(np.nan)))
    result = deploytool.verify(raw, [good, strict, broken], folder / "images")
    deploytool.save_reports(result, html=folder / "r.html", junit=folder / "r.xml", markdown=folder / "r.md")
    return result, folder


def test_the_published_schema_is_current_and_holds(verdict):
    schema = json.loads((ROOT / "docs" / "verify.schema.json").read_text())
    assert schema == schema_of(deploytool.Verdict), "python -m scripts.schema"
    document = json.loads(to_json(verdict[0]))
    jsonschema.validate(document, schema)
    document["comparisons"][1]["worst_images"][0]["in_reference"][0]["reason"] = "bad luck"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, schema)


def test_junit_fails_exactly_the_candidates_that_failed(verdict):
    root = ElementTree.parse(verdict[1] / "r.xml").getroot()
    failed = [
        [case.get("name") for case in suite.iter("testcase") if case.find("failure") is not None]
        for suite in root
    ]
    assert [names[:2] for names in failed] == [[], ["settings", "boxes"], ["boxes", "crowd probe"]]
    assert (root.get("tests"), root.get("failures")) == ("21", str(sum(map(len, failed))))
    assert root[1].get("name").endswith("<i>strict.onnx")
    assert "score threshold is 0.8" in root[1].find("testcase/failure").text


def test_markdown_keeps_names_as_text(verdict):
    tokens = MarkdownIt("commonmark").enable("table").parse((verdict[1] / "r.md").read_text("utf-8"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {each.type for each in inline} <= {"text", "strong_open", "strong_close", "code_inline"}
    assert not any(token.type == "html_block" for token in tokens)
    text = "".join(each.content for each in inline)
    assert text.startswith("FAIL: 2 of 3")
    assert all(phrase in text for phrase in ("<i>strict.onnx", "& é\\x01|_x_.png", "score threshold is 0.8"))
    assert any(name in text for name in NAMES[:2])
    assert not any("@" in each.content or "://" in each.content for each in inline if each.type == "text")


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_in_a_browser(browser, verdict, width):
    page, requests, complaints = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url[:5]))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto((verdict[1] / "r.html").as_uri())
    assert (page.title(), complaints) == ("FAIL: deploytool verify", [])
    assert [scheme for scheme in requests if scheme != "data:"] == ["file:"]
    assert page.locator("body > *").first.inner_text().startswith("FAIL: 2 of 3")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("img, i, script, h4 b").count() == 0

    section, worst = page.locator("section").nth(1), verdict[0].comparisons[1].worst_images[0]
    assert "score threshold is 0.8" in section.locator(".problems").inner_text()
    assert section.locator(".plot").count() == 2
    assert section.locator(".plot circle").count() == len(verdict[0].comparisons[1].distributions.box_counts)
    first = section.locator("article").first
    assert first.locator("h4").inner_text().startswith(worst.image.replace("\x01", r"\x01"))
    left, right = (picture.bounding_box() for picture in first.locator(".picture").all())
    assert (left["y"] == right["y"]) == (width > 600)
    assert first.locator(".picture .missing").count() == worst.missing > 0
    # The best missing box is drawn last, where it lies in the input.
    drawn, (x1, y1, x2, _) = (
        first.locator(".picture .missing rect").last.bounding_box(),
        worst.best_missing.xyxy,
    )
    zoom = left["width"] / 256
    assert [drawn["x"] - left["x"], drawn["y"] - left["y"], drawn["width"]] == pytest.approx(
        [x1 * zoom, y1 * zoom, (x2 - x1) * zoom], abs=8
    )
    assert (
        page.evaluate("""async () => {
        const picture = new Image();
        picture.src = document.querySelector("image").getAttribute("href");
        await picture.decode();
        return picture.width;
    }""")
        == 256
    )


def test_a_report_cannot_take_the_place_of_an_input(cli, raw, exported, scenes):
    assert cli("verify", raw, exported, "--images", scenes, "--html", exported).refused("ends in .html")


def commands(name):
    document = yaml.safe_load((ROOT / "docs" / "ci" / f"{name}.yml").read_text())
    if name == "gitlab-ci":
        return [(line, False) for line in document["verify"]["script"]]
    return [(step["run"], "if" in step) for step in document["jobs"]["verify"]["steps"] if "run" in step]


@pytest.mark.parametrize(
    ("name", "schema", "stricter"),
    [("github-actions", "github-workflows", True), ("gitlab-ci", "gitlab-ci", False)],
)
def test_the_ci_examples_are_valid_and_their_commands_gate(name, schema, stricter, scenes, tmp_path):
    example = ROOT / "docs" / "ci" / f"{name}.yml"
    subprocess.run(
        [sys.executable, "-m", "check_jsonschema", "--builtin-schema", f"vendor.{schema}", example],
        check=True,
    )
    to_torchscript(trained(), tmp_path / "model.torchscript")
    shutil.copytree(scenes, tmp_path / "photos")
    (tmp_path / "deploytool.toml").write_text("input-shape = 256\n" + "[verify]\nconf = 0.5\n" * stricter)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary"),
    }
    status = 0
    for command, always in commands(name)[1:]:  # after the installation
        if always or not status:
            status |= subprocess.run(["bash", "-ec", command], cwd=tmp_path, env=environment).returncode
    assert status == stricter
    assert (
        ElementTree.parse(tmp_path / "reports" / "verify.xml").getroot().get("failures") != "0"
    ) == stricter
    assert (tmp_path / "reports" / "verify.html").exists()
    assert name == "gitlab-ci" or (tmp_path / "summary").read_text().startswith("## FAIL")
