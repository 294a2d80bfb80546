"""`variants`, `embed` and `score --text` on a decoder, and the files that `variants` reads."""

import gzip
import json
import math
import os

import numpy as np
import pysam
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import engram_deploy as ed
from engram_deploy.models.past import Past
from tests.conftest import ALPHABET, DATA
from tests.genomics.genomes import GENOME, VCF_HEADER, reverse_complement, write_fasta
from tests.small_models import assert_close, logits_of

pytestmark = pytest.mark.filterwarnings("ignore:.*alleles have no score")
ONE, MITO = GENOME.values()
SITES = [
    ("chr1", 20, ONE[19], "A"),
    ("chrM", 1200, MITO[1199:1201], "G"),
    ("chr1", 3, ONE[2], "TT"),
]
VCF = VCF_HEADER + "".join(f"{c}\t{p}\t.\t{r}\t{a}\t.\tPASS\t.\n" for c, p, r, a in SITES)
CSV = "chrom,pos,ref,alt\n" + "".join(",".join(map(str, site)) + "\n" for site in SITES)


def log_likelihood(reference, letters):
    ids = [ALPHABET[letter] for letter in letters]
    logs = torch.tensor(logits_of(reference, [ids])[0, :-1]).log_softmax(-1)
    return float(logs[range(len(ids) - 1), ids[1:]].sum())


def true_score(reference, contig, position, ref, alt, window):
    before = contig[max(0, position - window // 2) : position]
    after = contig[position + len(ref) : position - window // 2 + window]
    return np.mean(
        [
            log_likelihood(reference, strand(before + alt + after))
            - log_likelihood(reference, strand(before + ref + after))
            for strand in (str, reverse_complement)
        ]
    )


@pytest.fixture
def run(small, tmp_path):
    """Scores a file's content against a reference's."""
    model = ed.load(small.bundle, "cpu", threads=1)

    def scores(content=VCF, genome=None):
        (path := tmp_path / "variants").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        genome = genome or write_fasta(tmp_path / "clean.fa", GENOME)
        return list(ed.variants(model, path, genome, window=24))

    return scores


ALLELES = st.lists(st.text("ACGT", min_size=1, max_size=3), min_size=1, max_size=3)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 297), st.integers(1, 3), ALLELES), min_size=1, max_size=4),
    st.integers(6, 41),
)
def test_any_alleles_score_as_two_whole_windows_do(model, exported, sites, window):
    folder = exported.source.parent
    lines = [f"chr1 {p + 1} {ONE[p : p + n]} {','.join(alts)}\n" for p, n, alts in sites]
    (folder / "sites.txt").write_text("".join(lines))
    results = ed.variants(
        model, folder / "sites.txt", write_fasta(folder / "g.fa", GENOME), window=window
    )
    expected = [
        true_score(exported.reference, ONE, p, ONE[p : p + n], alt, window)
        for p, n, alts in sites
        for alt in alts
    ]
    assert_close([result.score for result in results], expected, 5e-4)


def test_a_letter_that_the_model_lacks_ends_the_window(run, small, tmp_path):
    genome = write_fasta(tmp_path / "g.fa", {"1": ONE[:5] + "R" + ONE[6:40]})
    near, at = run(f"1 10 {ONE[9]} C\n1 6 N A\n", genome)
    assert_close(near.score, true_score(small.reference, ONE[6:], 3, ONE[9], "C", 24))
    assert (at.score, at.reason) == (None, "REF is not a sequence of known bases")


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(VCF.encode()),
        "\ufeff" + VCF.replace("\n", "\r\n") + "\r\n",
        VCF.replace("\t", "  ").rstrip(),
        VCF.removeprefix(VCF_HEADER),
        VCF.replace("\nchrM", f"\n{VCF_HEADER}chrM"),
        VCF.replace("INFO", "INFO\tFORMAT\tref")
        .replace("PASS\t.", 'PASS\tA="é\tGT\t0/1')
        .encode("cp1252"),
        CSV.partition("\n")[2],
        CSV.replace("1200", "1.2e+03").replace(",20,", ",2.0E+01,"),
        "My variants;;;\n\n" + CSV.replace(",", ";").replace("1200", "1 200") + ";;;\n",
        CSV.replace(",", ", ")
        .replace("chrom, pos", "Chromosome, Position")
        .replace("1200", '"1,200"'),
        "Alt\tnote\tRef\t#Chr\tPOS\n"
        + "".join(f'"{a}"\t\t{r}\t{c}\t{p}.0\n' for c, p, r, a in SITES),
    ],
    ids=range(11),
)
def test_variants_as_people_save_them(run, content):
    assert run(content) == run()


def test_references_as_people_save_them(run, tmp_path):
    clean, messy = run(), tmp_path / "messy"
    text = (
        f"\ufeff>chrM note\r\n{MITO[:7]}\r\n\r\n{MITO[7:].lower()}\r\n>chr1\r\n{ONE[:9]} {ONE[9:]}"
    )
    messy.write_bytes(gzip.compress(text.encode()))
    assert run(genome=messy) == clean and not list(tmp_path.glob("*.fai"))
    pysam.faidx(str(indexed := write_fasta(tmp_path / "indexed.fa", GENOME)))
    pysam.tabix_compress(str(indexed), str(packed := tmp_path / "packed.fa.gz"))
    pysam.faidx(str(packed))
    assert run(genome=indexed) == run(genome=packed) == clean
    write_fasta(indexed, dict(reversed(GENOME.items())))
    os.utime(f"{indexed}.fai", (0, 0))
    assert run(genome=indexed) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            VCF + f"chr1\t5\t.\t{ONE[5] * 9}\tA\t.\t.\t.\n",
            f"line 6: REF at chr1:5 is .* has {ONE[4:13]}",
        ),
        (VCF.replace("chr1", "1"), "no contig '1' .* calls it 'chr1'"),
        (VCF.replace("chrM", "MT"), "calls it 'chrM'"),
        (VCF.replace("\t20\t", "\t301\t"), "chr1:301 is outside"),
        (VCF.replace("\t20\t", "\t0\t"), "chr1:0 is outside"),
        (CSV.replace("1200", "1.200"), "line 3: pos must be a whole number"),
        (CSV.replace("1200", "1.2E+03"), "has been rounded"),
        (CSV + "chr1,7\n", "line 5: ref is missing"),
        (CSV.replace("alt", "alt,position"), "'pos' and 'position' mean the same"),
        (CSV.encode("utf-16"), "UTF-8"),
        (gzip.compress(VCF.encode())[:-12], "Cannot read"),
        (">chr1\nACGT\n", "neither VCF nor a table"),
        ("", "is empty"),
    ],
    ids=range(13),
)
def test_bad_variants_are_named(run, content, message):
    with pytest.raises(ed.InputError, match=message):
        run(content)


def test_the_command_writes_whole_tables(cli, run, small, tmp_path):
    clean = run(VCF + f"chr1\t20\t.\t{ONE[19]}\t=cmd\t.\t.\t.\n")
    vcf, genome, out = (tmp_path / name for name in ("variants", "clean.fa", "out.tsv"))
    command = ["variants", small.bundle, vcf, "--reference", genome, "--window", 24]
    assert cli(*command, "-o", out).status == 0
    header, first, *_, last = (line.split("\t") for line in out.read_text().splitlines())
    assert header == ["chrom", "pos", "ref", "alt", "score", "reason"]
    assert first == [*map(str, SITES[0]), f"{clean[0].score:.6f}", ""] and last[3:5] == [
        "'=cmd",
        "",
    ]
    assert json.loads(cli(*command, "--json").out)[3]["alt"] == "=cmd"
    assert "is an input" in cli(*command, "-o", genome).err
    before = out.read_text()
    vcf.write_text(VCF + "chr9\t1\t.\tA\tC\t.\t.\t.\n")
    assert cli(*command, "-o", out).status == 2 and out.read_text() == before
    assert not cli(*command).out
    vcf.write_text(VCF_HEADER)
    assert cli(*command).out == "\t".join(header) + "\n"


def test_a_decoder_embeds_its_last_hidden_state(model, exported, tmp_path):
    records, reference = {"a": ONE[:300], "b": "ACG", "c": "TTG"}, exported.reference
    path = write_fasta(tmp_path / "r.fa", records)
    for item, letters in zip(ed.embed(model, path), records.values(), strict=True):
        ids = torch.tensor([[ALPHABET[letter] for letter in letters]])
        with torch.no_grad():
            assert_close(item.embedding, reference.norm(reference.hidden(ids, Past()))[0].mean(0))
    with pytest.raises(ed.InputError, match="Export the model again"):
        list(ed.embed(ed.load(DATA / "bundles/format-3", "cpu"), path))


def test_the_perplexity_of_a_text(cli, small, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(f"\ufeff{ONE[:50]}\r\n\r\n{ONE[50:70]}\r\n".encode())
    (result,) = json.loads(cli("score", small.bundle, "--text", path, "--json").out)
    total = log_likelihood(small.reference, ONE[:50]) + log_likelihood(small.reference, ONE[50:70])
    assert result["tokens"] == 68
    assert_close(result["perplexity"], math.exp(-total / 68), 1e-3)
    path.write_text("ACGT\nAC?T\n")
    assert "line 2: '?'" in cli("score", small.bundle, "--text", path).err
