"""What pip installs, and what the messages tell people to install."""

import re
import tomllib
from pathlib import Path

import pytest
import tokenizers
from packaging.requirements import Requirement

import engram_deploy as ed
from engram_deploy.errors import REQUIREMENTS
from tests.conftest import DATA
from tests.tampering import copy_of, reseal

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
DECLARED = [
    line
    for lines in (PROJECT["dependencies"], *EXTRAS.values())
    for line in lines
    if Requirement(line).name != PROJECT["name"]
]
WITH_TOKENIZER = DATA / "bundles/format-1-tensorrt"


@pytest.mark.parametrize("line", DECLARED, ids=lambda line: Requirement(line).name)
def test_every_dependency_is_capped(line):
    assert {"<", "=="} & {bound.operator for bound in Requirement(line).specifier}


def test_hints_and_the_slim_list_equal_the_project_file():
    for extra in EXTRAS.keys() - {"dev"}:
        assert REQUIREMENTS[extra].split() == EXTRAS[extra]
    assert set(" ".join(REQUIREMENTS.values()).split()) <= set(DECLARED)
    slim = re.findall(r"^\w.*", (ROOT / "requirements-serve.txt").read_text(), re.M)
    plain = {line.partition(";")[0] for line in PROJECT["dependencies"] if "-gpu" not in line}
    assert {*slim, *REQUIREMENTS["export"].split()} == plain | {*EXTRAS["serve"]}


def test_version(cli):
    result = cli("--version")
    assert (result.status, result.out) == (0, f"engram-deploy {ed.__version__}\n")


def test_an_unsupported_tokenizers_is_blamed_and_not_the_file(monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(ed.BackendError, match=r'tokenizers 1.0.1.*pip install "tokenizers'):
        ed.load(WITH_TOKENIZER, "cpu")


def test_a_tokenizer_is_called_damaged_only_if_it_changed(tmp_path):
    file = copy_of(WITH_TOKENIZER, tmp_path) / "tokenizer.json"
    file.write_bytes(file.read_bytes().replace(b'"BPE"', b'"NEW"'))
    with pytest.raises(ed.BundleError, match="damaged"):
        ed.load(file.parent, "cpu")
    reseal(file.parent)
    with pytest.raises(ed.BackendError, match="intact, but tokenizers"):
        ed.load(file.parent, "cpu")
