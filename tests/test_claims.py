"""Class names must agree between all their sources, and the user can waive NMS for a raw head."""

import pytest

import deploytool
from deploytool.parity.names import name_findings
from deploytool.runs.subject import Facts
from deploytool.spec.contract import METADATA_KEY, Contract
from tests.builders import Then, contract_of, edited, to_onnx, with_metadata

SOURCES = ["given", "contract", "metadata", "reference_contract", "reference_metadata"]
FEW = "00000[0-3]*"


@pytest.fixture
def differ(exported):
    """Tells whether lists of names disagree, each given as `source="a,b,c"`."""
    template = Contract.model_validate(contract_of(exported))

    def facts(contract, metadata):
        entries = {"names": repr(metadata)} if metadata else {}
        if contract:
            entries[METADATA_KEY] = template.model_copy(update={"names": contract}).model_dump_json()
        return Facts.model_construct(label="m.onnx", metadata=entries)

    def compare(head=template.head, **lists):
        given, *names = (tuple(lists[source].split(",")) if source in lists else None for source in SOURCES)
        return bool(list(name_findings(given, facts(*names[:2]), facts(*names[2:]), head)))

    compare.head = template.head
    return compare


@pytest.mark.parametrize("odd", SOURCES)
def test_every_source_is_compared_with_every_other(differ, odd):
    for other in set(SOURCES) - {odd}:
        assert differ(**{odd: "b,a,c", other: "a,b,c"})
        assert not differ(**{odd: "a,bee,c", other: "a,b,c"})


@pytest.mark.parametrize(
    ("contract", "metadata", "expected"),
    [
        ("a,a,c", "a,b,c", True),
        ("a,b,c", "a,a,c", True),
        ("Hard_hat,Cat,c", "cat,hard hat,c", True),
        ("A,a,c", "a,A,c", True),
        ("Cat,Dog,c", "cat,dog,c", False),
        ("background,a,b", "a,b,c", True),
        ("a,b,c", "background,a,b,c", False),
        ("b,a,c", "background,a,b,c", True),
        ("N/A,a,N/A", "background,a,N/A", False),
        ("1,2,3", "0,1,2", False),
        ("1,0,2", "0,1,2", True),
        ("person,car,dog", "person,bicycle,car,bus,dog", False),
    ],
)
def test_an_export_beside_the_names_of_its_source(differ, contract, metadata, expected):
    assert differ(contract=contract, metadata=metadata, reference_metadata=metadata) == expected


def test_a_background_may_be_left_out(differ):
    head = differ.head.changed(background=0)
    assert not differ(head, given="background,a,b", metadata="a,b", reference_metadata="none,a,b")
    assert differ(head, given="background,a,b", reference_metadata="b,a")


def test_another_number_of_names(differ):
    assert differ(given="a,b,c", metadata="a,b,c,d")
    assert differ(None, metadata="a,b", reference_metadata="a,b,c")


def test_the_right_names_do_not_excuse_a_candidate_with_wrong_ones(raw, exported, scenes, tmp_path):
    names = contract_of(exported)["names"]
    swapped = edited(exported, tmp_path / "m.onnx", with_metadata(names=repr(names[::-1])))
    (comparison,) = deploytool.verify(raw, swapped, scenes / FEW, names=names).comparisons
    assert [finding.code for finding in comparison.findings] == ["names-differ"]


def test_a_recording_keeps_the_names_of_its_contract(cli, raw, exported, scenes, tmp_path):
    deploytool.export(raw, tmp_path / "m.onnx", names=contract_of(exported)["names"][::-1])
    assert cli("record", exported, "--images", scenes / FEW, "-o", tmp_path / "m.rec").status == 0
    (comparison,) = deploytool.verify(tmp_path / "m.rec", tmp_path / "m.onnx", scenes / FEW).comparisons
    assert [finding.code for finding in comparison.findings] == ["names-differ"]


def codes_of_raw_head(tail, raw, scenes, tmp_path, **options):
    candidate = to_onnx(Then(tail), tmp_path / "m.onnx")
    (comparison,) = deploytool.verify(raw, candidate, scenes / FEW, **options).comparisons
    return {finding.code for finding in comparison.findings}


def test_only_the_user_lets_a_raw_head_pass(raw, scenes, tmp_path):
    assert codes_of_raw_head(lambda head: head, raw, scenes, tmp_path) == {"nms-missing"}
    assert codes_of_raw_head(lambda head: head, raw, scenes, tmp_path, nms="none") == set()


def test_a_raw_head_that_differs_fails(raw, scenes, tmp_path):
    assert "boxes-differ" in codes_of_raw_head(lambda head: head * 0.9, raw, scenes, tmp_path, nms="none")
