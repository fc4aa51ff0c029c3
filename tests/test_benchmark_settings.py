"""The benchmark's settings files, which take too long to run."""

import pytest
from conftest import REPOSITORY

from benchmarks.studies import section_names
from ltmed.data.catalogue import CATALOGUE, SIZED
from ltmed.methods.registry import select_methods
from ltmed.options import read_config
from ltmed.targets import SINGLE_LABEL


def sections(name):
    file = REPOSITORY / "benchmarks" / name
    return {title: read_config(file, title) for title in section_names(file)}


@pytest.mark.parametrize("name", ["studies.ini", "monica.ini"])
def test_every_section_names_known_data_and_methods(name):
    for options in sections(name).values():
        assert options["data"] in CATALOGUE | SIZED or "labels" in options
        assert len(select_methods(options["methods"])) >= len(options["methods"])


def test_the_studies_of_blood_cover_every_method():
    studies = sections("studies.ini")
    methods = [method for name in ("blood", "blood-single", "blood-costly") for method in studies[name]["methods"]]
    covered, every = ({recipe.id for recipe in select_methods(names, SINGLE_LABEL)} for names in (methods, ["all"]))
    assert covered >= every
