"""The methods and their options, as a user meets them."""

import onnx
import pytest

import deploytool
from tests.builders import CONFIG, FACTORY, contract_of, edited, with_contract, without_metadata

FLAGS = [
    "--nms hard --small-box 14 --small-box-iou 0.2 --pixel-offset",
    "--nms diou --diou-beta 0.6 --class-group circle,square --min-area 80",
    "--nms soft-linear --conf 0.05 --multi-label",
    "--nms soft-gaussian --sigma 0.8 --conf 0.1 --agnostic",
    "--nms soft-gaussian --conf 0.05 --merge-iou 0.8 --merge-ratio 1.2",
    "--nms none --merge-iou 0.6",
]


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.slow
def test_export_verify_and_predict(cli, raw, scenes, tmp_path, flags, target):
    out, flags = tmp_path / "out.onnx", flags.split()
    names = ["--names", "circle,square,triangle"]
    done = cli("export", raw, "-o", out, "--target", target, *names, *flags)
    assert done.status == 0, done.err
    assert all(flag in done.out for flag in flags if flag.startswith("--"))
    onnx.checker.check_model(out, full_check=True)
    waiver = ["--nms", "none"] if "none" in flags else []
    assert cli("verify", FACTORY, out, "--images", scenes, "--config", CONFIG, *waiver).status == 0
    assert cli("verify", raw, out, "--images", scenes, *flags).status == 0
    in_graph, on_host = (
        [
            len(image["detections"])
            for image in cli("predict", *arguments, "--images", scenes, "--json").json["images"]
        ]
        for arguments in ([out], [raw, *names, *flags])
    )
    assert in_graph == on_host


@pytest.mark.parametrize(
    ("declared", "built"),
    [
        ({"nms": "soft-gaussian"}, {"nms": "soft-gaussian", "sigma": 0.52}),
        ({"nms": "soft-gaussian"}, {"nms": "soft-linear"}),
        ({"nms": "soft-linear"}, {}),
        ({"nms": "diou"}, {}),
        ({"nms": "diou"}, {"nms": "diou", "diou_beta": 0.2}),
        ({"nms": "diou", "diou_beta": 0.2}, {"nms": "diou"}),
        ({"nms": "soft-gaussian", "pixel_offset": True}, {"nms": "soft-gaussian"}),
        ({"small_box": 14, "small_box_iou": 0.95}, {}),
        ({"min_area": 150}, {}),
        ({"class_group": ["0,1"]}, {}),
        ({"merge_iou": 0.1}, {}),
        ({}, {"merge_iou": 0.1}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_graph_that_does_not_do_what_its_contract_says(raw, scenes, tmp_path, declared, built):
    deploytool.export(raw, tmp_path / "declared.onnx", conf=0.05, **declared)
    deploytool.export(raw, tmp_path / "built.onnx", conf=0.05, **built)
    liar = edited(
        tmp_path / "built.onnx", tmp_path / "m.onnx", with_contract(contract_of(tmp_path / "declared.onnx"))
    )
    assert not deploytool.verify(raw, liar, scenes).passed


def test_the_function_shows_the_settings_that_run(cli, raw, scenes, tmp_path):
    def widen(model):
        (node,) = (node for node in model.graph.node if node.op_type == "SoftNMSGaussian")
        next(each for each in node.attribute if each.name == "sigma").f = 2

    deploytool.export(raw, tmp_path / "out.onnx", nms="soft-gaussian", conf=0.1)
    model = edited(tmp_path / "out.onnx", tmp_path / "m.onnx", without_metadata, widen)
    nms = deploytool.inspect(model).nms
    assert (nms.status, nms.settings) == ("present", {"nms": "soft-gaussian", "conf": 0.1, "sigma": 2})
    (comparison,) = deploytool.verify(raw, model, scenes).comparisons
    assert [finding.code for finding in comparison.findings] == ["mostly-duplicates"]
    assert deploytool.verify(raw, model, scenes, sigma=2).passed
    assert cli("export", model, "-o", tmp_path / "again.onnx").refused("already has NMS")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sigma 0.5", "--sigma has no effect with --nms hard"),
        ("--nms soft-linear --diou-beta 1", "--diou-beta has no effect"),
        ("--nms soft-gaussian --iou 0.5", "--iou has no effect"),
        ("--nms soft-gaussian --small-box 9 --small-box-iou 0.3", "--small-box has no effect"),
        ("--nms none --agnostic", "--agnostic has no effect"),
        ("--nms none --pixel-offset", "--pixel-offset has no effect"),
        ("--agnostic --class-group 0,1", "--class-group has no effect with --agnostic"),
        ("--merge-ratio 2", "without --merge-iou"),
        ("--merge-iou 0.45", "leaves no pair"),
        ("--nms diou --merge-iou 0.8", "leaves no pair"),
        ("--nms soft-linear --merge-iou 0.8", "leaves no pair"),
        ("--nms soft-gaussian --merge-iou 0.9", "leaves no pair"),
        ("--small-box 9", "go together"),
        ("--small-box-iou 0.3", "go together"),
        ("--class-group 0", "two classes"),
        ("--class-group 0,1 --class-group 1,2", "each class once"),
        ("--class-group 0,3", "no class '3'"),
        ("--class-group cat,dog", "--names"),
        ("--class-group cats,dog --names cat,dog,eel", "try: cat"),
        ("--nms soft-gaussian --sigma 0", "--sigma"),
    ],
)
def test_an_option_without_effect_is_an_error(cli, raw, scenes, tmp_path, flags, cause):
    assert cli("export", raw, "-o", tmp_path / "out.onnx", *flags.split()).refused(cause)
    assert cli("predict", raw, "--images", scenes, *flags.split()).refused(cause)


def test_a_target_that_cannot_names_one_that_can(cli, raw, tmp_path):
    arguments = ["export", raw, "-o", tmp_path / "out.onnx", "--max-candidates", 3841]
    assert cli(*arguments, "--target", "portable").refused("--target onnxruntime")
    assert cli(*arguments).status == 0


def test_class_groups_in_a_config(cli, raw, tmp_path):
    (tmp_path / "c.toml").write_text('names = ["a", "b", "c"]\nclass-group = [["c", "a"]]')
    cli("export", raw, "-o", tmp_path / "out.onnx", "--config", tmp_path / "c.toml")
    assert contract_of(tmp_path / "out.onnx")["suppression"]["class_group"] == [[0, 2]]
