"""Whatever is in a file, our own readers give a result or an error for the user."""

import json
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deploytool
from deploytool.data.decoding import read_bgr
from deploytool.data.images import find_images
from deploytool.data.truth import GroundTruth
from deploytool.runtimes.engines.plan import read_plan
from deploytool.spec.contract import METADATA_KEY, read_contract
from tests.builders import contract_of

ODD = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    2**70,
    0.5,
    -1e300,
    float("nan"),
    "",
    "0",
    "t",
    "²",
    "\0",
    "\ud800",
    [],
    [[]],
    [0],
    {},
    {"a": 1},
]
GONE = object()


def places(node, path=()):
    children = (
        node.items() if isinstance(node, dict) else enumerate(node[:4]) if isinstance(node, list) else ()
    )
    return [path, *(each for key, child in children for each in places(child, (*path, key)))]


def replaced(node, path, value):
    if not path:
        return value
    keys = list(node) if isinstance(node, dict) else range(len(node))
    pairs = [(key, replaced(node[key], path[1:], value) if key == path[0] else node[key]) for key in keys]
    pairs = [pair for pair in pairs if pair[1] is not GONE]
    return dict(pairs) if isinstance(node, dict) else [child for _, child in pairs]


def mutants(document):
    changes = st.tuples(st.sampled_from(places(document)[1:]), st.sampled_from([*ODD, GONE]))
    return changes.map(lambda change: json.dumps(replaced(document, *change)))


def scrambled(content):
    def edit(change):
        start, length, other = change
        return content[:start] + other + content[start + length :]

    return st.tuples(
        st.integers(0, len(content)), st.sampled_from([0, 1, 4, len(content)]), st.binary(max_size=4)
    ).map(edit)


def fuzz(inputs, read, examples=300):
    """Some of the inputs must be refused, or they test nothing."""
    refused = []

    @settings(max_examples=examples)
    @given(inputs)
    def check(content):
        refused.append(True)
        with suppress(deploytool.InputError, deploytool.CannotRunError):
            read(content)
            refused.pop()

    check()
    assert len(refused) > examples / 10


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_contracts(exported):
    fuzz(mutants(contract_of(exported)), lambda text: read_contract({METADATA_KEY: text}, "m"), 1000)


def test_engine_prefixes(tmp_path):
    header = json.dumps({"names": {"0": "a"}, "args": {"int8": False}}).encode()
    fuzz(
        scrambled(len(header).to_bytes(4, "little") + header + b"plan"),
        lambda content: read_plan(written(tmp_path / "m.engine", content)),
    )


@pytest.mark.parametrize("kind", ["raw", "exported"])
def test_recordings(kind, request, scenes, tmp_path):
    images = scenes / "000002.png"
    sound = deploytool.record(request.getfixturevalue(kind), images, tmp_path / "sound").path
    with zipfile.ZipFile(sound) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def with_member(change):
        with zipfile.ZipFile(tmp_path / "r", "w") as archive:
            for name, content in (members | change).items():
                archive.writestr(name, content)
        deploytool.predict(tmp_path / "r", images)

    manifests = st.fixed_dictionaries({"recording.json": mutants(json.loads(members["recording.json"]))})
    tables = st.one_of(st.fixed_dictionaries({name: scrambled(each)}) for name, each in members.items())
    fuzz(manifests | tables, with_member)
    fuzz(
        scrambled(sound.read_bytes()),
        lambda content: deploytool.predict(written(tmp_path / "r", content), images),
        150,
    )


def test_labels_and_results(scenes, tmp_path):
    labels = json.loads((scenes / "instances.json").read_text())
    labels |= {"images": labels["images"][:2], "annotations": labels["annotations"][:2]}
    rows = [each | {"score": 0.5} for each in labels["annotations"] * 2]
    results, truth = (
        written(tmp_path / "r.json", json.dumps(rows)),
        written(tmp_path / "l.json", json.dumps(labels)),
    )
    fuzz(
        mutants(labels), lambda text: deploytool.diagnose(results, labels=written(tmp_path / "x.json", text))
    )
    fuzz(mutants(rows), lambda text: deploytool.diagnose(written(tmp_path / "x.json", text), labels=truth))
    fuzz(
        mutants(rows),
        lambda text: deploytool.fuse([results, written(tmp_path / "x.json", text)], tmp_path / "o.json"),
        100,
    )


def test_yolo_labels_and_images(scenes, tmp_path):
    picture = (scenes / "000002.png").read_bytes()[:200]
    files = find_images(written(tmp_path / "a.png", picture))
    sound = {"a.txt": b"1 0.5 0.5 0.2 0.2\n0 .1 .1 .2 .1 .2 .2", "data.yaml": b"nc: 2\nnames: {0: a, 1: b}\n"}

    def read(change):
        for name, content in (sound | change).items():
            written(tmp_path / name, content)
        GroundTruth(tmp_path / "data.yaml", files).objects(0, (9, 9))

    fuzz(st.one_of(st.fixed_dictionaries({name: scrambled(each)}) for name, each in sound.items()), read)
    starts = st.sampled_from(
        [
            picture[:40],
            b"\xff\xd8\xff\xe1\0\x10Exif\0\0II*\0",
            b"II*\0\x08\0\0\0\1\0",
            b"RIFF\0\0\0\0WEBPVP8X",
            b"<?xml <svg",
            b"P6 9 9",
        ]
    )
    fuzz(starts.flatmap(scrambled), lambda content: read_bgr(written(tmp_path / "a.png", content)))
