"""Case files as people save and type them."""

import pytest

import opkiln
from opkiln.tools.harness.cases import load, select
from opkiln.tools.harness.results import Options
from opkiln.tools.harness.runner import run_case
from tests.target import TARGET

CLEAN = """\
format = 1

[[case]]
name = "pool"
op = "avg_pool2d"
shapes = [[1, 2, 7, 7]]
dtype = "float32"
step = "train"
attrs = { kernel = [3, 3], padding = "same" }
"""


@pytest.fixture
def write(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return tmp_path / "mine.toml"

    return write


def outcome(path):
    return run_case(*load(path), Options())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("format", "\ufeffformat"),
        ("\n", "\r\n"),
        ('"same"', '"SAME"'),
        ("[3, 3]", "3"),
        ('"float32"', '["Float32"]'),
        ('"train"', '"Train"'),
    ],
)
def test_variants_give_the_same_result(write, old, new):
    clean, variant = outcome(write(CLEAN)), outcome(write(CLEAN.replace(old, new)))
    assert (variant.status, variant.error) == ("passed", clean.error)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shapes", "shape", "case 'pool': unknown key 'shape'; did you mean 'shapes'"),
        ("[[case]]", "[[cases]]", "unknown key 'cases'; did you mean 'case'"),
        ("[[case]]", "[case]", r"write \[\[case\]\]"),
        (
            "[[1, 2, 7, 7]]",
            "[1, 2, 7, 7]",
            r"case 'pool': shapes\[0\] is 1; it must be a valid list",
        ),
        ("7, 7", "7, 7.5", r"shapes\[0\]\[3\] is 7.5; it must be a valid integer"),
        ("float32", "flaot32", "case 'pool': 'flaot32' is not a dtype; did you mean 'float32'"),
        ("train", "trian", "step is 'trian'; did you mean 'train'"),
        ('name = "pool"', "", "case 1: the key 'name' is missing"),
        ("format = 1", "", "begin the file with format = 1"),
        ("format = 1", "format = 2", "format is 2; this opkiln reads format 1"),
        ('"pool"', "pool", "not valid TOML.*line 4"),
        ("format = 1", CLEAN, "two cases are named 'pool'"),
        (
            "[[case]]",
            '[[tolerance]]\nop = "avg_pool"\nrtol = 0\natol = 0\n[[case]]',
            "'avg_pool2d'",
        ),
    ],
)
def test_mistakes_are_named_with_their_file_and_case(write, old, new, message):
    with pytest.raises(opkiln.Error, match=f"mine.toml.*{message}"):
        load(write(CLEAN.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("avg_pool2d", "avgpool2d", "did you mean 'avg_pool2d'"),
        ("avg_pool2d", "no_such_module:pool", "no_such_module could not be imported"),
        ("kernel", "kernal", "no attribute 'kernal'; did you mean 'kernel'"),
        ("step", "inputs = [[1, 2]]\nstep", "inputs[0] has shape (2,); it must be (1, 2, 7, 7)"),
        ("step", "inputs = [{ low = 3 }]\nstep", "low = 0, high = 10"),
    ],
)
def test_mistakes_in_one_case_are_its_error(write, old, new, message):
    result = outcome(write(CLEAN.replace(old, new)))
    assert result.status == "error"
    assert message in result.explanation


def test_unreadable_files(write, tmp_path):
    with pytest.raises(opkiln.Error, match="save it as UTF-8"):
        load(write(CLEAN, "utf-16"))
    with pytest.raises(opkiln.Error, match="at most 16 MiB"):
        load(write("#" * (2**24 + 1)))
    with pytest.raises(opkiln.Error, match="No such file"):
        load(tmp_path / "absent.toml")


def test_a_tolerance_row_of_the_file_replaces_the_default(write):
    case = 'format = 1\n[[case]]\nname = "m"\nop = "mean"\nshapes = [[3]]\ninputs = ["arange"]\n'
    case += "expect = 1.01\n"
    row = '[[tolerance]]\nop = "mean"\ndtype = "{}"\nrtol = 0.02\natol = 0\n'
    assert outcome(write(case)).status == "failed"
    assert outcome(write(case + row.format("float16"))).status == "failed"
    assert outcome(write(case + row.format("float32"))).status == "passed"


def test_a_convolution_large_enough_for_winograd_passes(write):
    case = 'format = 1\n[[case]]\nname = "c"\nop = "conv2d"\nattrs.padding = 1\n'
    result = outcome(write(case + "shapes = [[1, 64, 28, 28], [64, 64, 3, 3]]\nconstants = [1]"))
    assert result.status == "passed", result.explanation


def test_selection_by_name_and_level():
    assert {case.op for case in select([], ["mean_ad", "conv*nhwc"], None)} == {"mean_ad", "conv2d"}
    assert len(select([], ["mean_ad"], 0)) < len(select([], ["mean_ad"], 1)) == 13
    assert len(select([], ["max_pool_index-plane-s1p1"], None)) == 1
    with pytest.raises(opkiln.Error, match="no case is named like 'zebra'"):
        select([], ["zebra"], None)


@pytest.mark.parametrize("case", select([], [], 0), ids=lambda case: case.name)
def test_shipped_case(case):
    result = run_case(case, Options(TARGET))
    assert result.status == "passed", result.explanation
