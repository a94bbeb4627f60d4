"""Keeping some classes, and matching the labels' names to a model's."""

import pytest

import pipeline
from pipeline.cli.app import app
from pipeline.cli.config import name_pairs
from pipeline.core.classes import ClassNames, require_class
from pipeline.core.errors import UsageError
from pipeline.detectors.catalogue import open_model
from tests.support.results import table
from tests.support.scenes import COLOURS, put, scene, voc_xml


def test_kept_classes_give_one_id_whatever_their_order_or_spelling():
    ids = {
        open_model(classes=names).id
        for names in ("sofa,dog", " Dog , couch,", ["DOG", "sofa", "dog"], ("couch", "dog"))
    }
    ids.add(open_model(open_model(classes="cat,dog,sofa"), classes="dog,sofa").id)
    assert len(ids) == 1 and not ids & {open_model().id, open_model(classes="dog").id}
    assert open_model(classes=open_model().classes[::-1]).id == open_model("voc").id


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("dog,bicicle", "Did you mean bicycle"),
        ("quokka", "It has aeroplane, bicycle"),
        (" , ", "is empty"),
    ],
)
def test_a_wrong_class_is_refused_with_help(names, message):
    with pytest.raises(UsageError, match=message):
        open_model(classes=names)


def test_keeping_classes_only_drops_rows(model):
    picture = scene(1, decoys=8).png()
    whole = pipeline.load_detector(model).predict(picture)
    kept = pipeline.load_detector(model, classes="blue,green").predict(picture)
    assert set(whole.label) == {"red", "green", "blue"}
    assert kept.equals(whole[whole.label != "red"].reset_index(drop=True))


def test_every_voc_class_is_one_of_cocos_and_back():
    voc, coco = open_model("voc").classes, open_model("coco").classes
    as_coco = open_model("coco", classes=voc).classes
    assert len(as_coco) == 20 and open_model("voc", classes=as_coco).classes == voc
    assert ClassNames.of(coco).name_of("TV_monitor") == "tv"
    assert ClassNames.of(voc).name_of("Airplane") == "aeroplane"


def test_two_spellings_stay_two_classes_where_a_model_has_both():
    names = ClassNames.of(["sofa", "Couch", "aeroplane"])
    assert [names.name_of(n) for n in ("sofa", "couch", "airplane")] == [
        "sofa",
        "couch",
        "aeroplane",
    ]
    assert require_class("couch", ["sofa", "Couch"], "a model") == "Couch"


def test_the_users_names_come_first():
    names = ClassNames.of(["dog", "sofa", "chair"], {"Puppy": "DOG", "couch": "chair"})
    assert [names.name_of(name) for name in ("puppy", "couch", "cat")] == ["dog", "chair", "cat"]
    assert ClassNames.of(["sofa"], {"couch": "couch"}).name_of("couch") == "couch"
    with pytest.raises(UsageError, match=r"'puppy'.*Did you mean dog"):
        ClassNames.of(["dog"], {"puppy": "dogs"})
    with pytest.raises(UsageError, match="twice"):
        ClassNames.of(["dog", "cat"], {"pet": "dog", "PET": "cat"})


def test_labels_under_other_names_are_scored_by_the_settings_file(in_process, model, tmp_path):
    shown = scene(0)
    labels = voc_xml([(f"Light-{name}", box) for name, box in shown.objects])
    names = "".join(f"light-{name} = '{name}'\r\n" for name in COLOURS)
    settings = f"\ufeffclasses = ['RED', 'blue', 'green']\r\n[Class-Names]\r\n{names}"
    put(tmp_path, {"in/a.png": shown.png(), "in/a.xml": labels, "my.toml": settings.encode()})
    flags = "--model", model, "--config", tmp_path / "my.toml"
    app(
        list(map(str, ["detect", tmp_path / "in", tmp_path / "out", *flags])), standalone_mode=False
    )
    assert (table(tmp_path / "out", "matches").outcome == "correct").sum() == 3


def test_pairs_of_names_on_the_command_line():
    assert name_pairs(["a=b, c = d", "e,f=g"]) == {"a": "b", "c": "d", "e,f": "g"}
    with pytest.raises(UsageError, match="NAME=CLASS"):
        name_pairs(["puppy"])
