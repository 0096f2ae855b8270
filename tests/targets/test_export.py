import os
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import opkiln
from tests.targets import programs

CALLER = Path(__file__).with_name("caller.c")
TABLE = np.arange(16, dtype=np.float32)
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]


def run(*command, **environment):
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    programs.kernel(programs.lookup_program(), {1: TABLE}).export(folder / "liblookup.so")
    twice = programs.kernel(programs.double_program())
    twice.export(folder / "libtwice.so", also={"twice_more": twice})
    return folder


@pytest.mark.parametrize(
    "compiler",
    [["cc", "-std=c99"], ["c++", "-x", "c++"], ["cc", "-std=c99", "-fsanitize=address,undefined"]],
    ids=["c99", "c++", "sanitized"],
)
def test_a_c_program_calls_two_libraries(folder, compiler, tmp_path):
    program = tmp_path / "caller"
    libraries = [f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-llookup", "-ltwice"]
    run(*compiler, *STRICT, CALLER, "-o", program, "-pthread", *libraries)
    assert run(program, OPKILN_NUM_THREADS="3", ASAN_OPTIONS="allocator_may_return_null=1") == ""


def test_only_its_own_names_are_visible_and_only_libc_is_needed(folder):
    symbols = run("nm", "-D", "--defined-only", "-j", folder / "libtwice.so").split()
    assert symbols == [
        "twice",
        "twice_error",
        "twice_more",
        "twice_more_error",
        "twice_set_threads",
    ]
    needed = re.findall(r"NEEDED.*\[(\w+)", run("readelf", "-d", folder / "libtwice.so"))
    assert set(needed) <= {"libc", "libm", "libpthread"}


def test_the_header_documents_each_argument(folder):
    header = (folder / "liblookup.h").read_text()
    assert "int lookup(const int64_t *indices, float *out, int64_t n);" in header
    assert "indices  input, int64, shape (n)" in header
    assert "table" not in header


def test_load(folder):
    kernel = opkiln.load(folder / "liblookup.so")
    assert np.array_equal(kernel(np.array([3, 0, 5])[::-1]), [6, 0, 10])
    assert (kernel.explain(), kernel.workspace_bytes) == ("by hand", 64)
    with pytest.raises(IndexError, match="indices holds"):
        kernel(np.array([3, 16]))
    with pytest.raises(opkiln.Error, match="loaded from a library cannot show its source"):
        kernel.source()
    x = np.ones((3, 16), np.float32)
    assert np.array_equal(opkiln.load(folder / "libtwice.so", "twice_more")(x), 2 * x)
    with pytest.raises(opkiln.Error, match="holds twice, twice_more"):
        opkiln.load(folder / "libtwice.so", "thrice")


def test_load_sees_a_new_file_at_an_old_path(tmp_path):
    path = tmp_path / "liblookup.so"
    for scale in (1, 10):
        programs.kernel(programs.lookup_program(), {1: scale * TABLE}).export(path)
        assert np.array_equal(opkiln.load(path)(np.array([1, 2])), [4 * scale, 2 * scale])


def test_load_refuses_what_is_not_a_whole_library(folder, tmp_path):
    whole = (folder / "liblookup.so").read_bytes()
    files = [
        (b"", "not a shared library"),
        (b"some text", "not a shared library"),
        (whole[:30], "truncated"),
        (whole[: len(whole) // 2], "truncated"),
        (whole[:-1], "truncated"),
        (Path(np._core._multiarray_umath.__file__).read_bytes(), "did not export"),
        (whole.replace(b'{"format": 1', b'{"format": 9'), "format 9"),
        (whole.replace(b'{"format": 1', b"<garbled...>"), "damaged"),
    ]
    for contents, message in files:
        (tmp_path / "libbad.so").write_bytes(contents)
        with pytest.raises(opkiln.Error, match=message):
            opkiln.load(tmp_path / "libbad.so")
    with pytest.raises(opkiln.Error, match="No such file"):
        opkiln.load(tmp_path / "libnone.so")


def test_a_library_for_another_cpu_is_packed_here_and_refuses_to_run(tmp_path):
    kernel = programs.kernel(programs.lookup_program(), {1: TABLE}, mattr=["+xop", "+avx512f"])
    kernel.export(tmp_path / "libforeign.so")
    assert (2 * TABLE).tobytes() in (tmp_path / "libforeign.so").read_bytes()
    with pytest.raises(RuntimeError, match=r"lacks instructions.*avx512f"):
        opkiln.load(tmp_path / "libforeign.so")(np.array([1, 2]))


@pytest.mark.parametrize(
    "name",
    ["gem.so", "libgem.dll", "lib.so", "lib2d.so", "liba-b.so", "libint.so", "libclass.so",
     "libfree.so", "libexp.so", "libopkiln_run.so", "libx;y.so", "libNULL.so", "libEOF.so",
     "libFILE.so", "libuint.so", "libINT64_C.so", "libCPU_SET.so", "libatexit.so", "libgai.so",
     "libsignbit.so", "libFP_NAN.so", "libomp_get_num_places.so", "a\0/libx.so"],
)  # fmt: skip
def test_bad_names_are_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"libNAME\.so|cannot name a C function"):
        programs.kernel(programs.double_program()).export(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_names_that_the_library_uses_inside_are_free(tmp_path):
    names = ["code", "arena", "array0", "size0", "steps", "double_", "work", "Gain", "x0", "rax"]
    kernel = programs.kernel(programs.double_program())
    kernel.export(tmp_path / "library.so", also=dict.fromkeys(names, kernel))
    x = np.ones((3, 16), np.float32)
    for name in ["rary", *names]:
        assert np.array_equal(opkiln.load(tmp_path / "library.so", name)(x), 2 * x)


@pytest.mark.parametrize("name", ["NULL", "si_pid", "st_mtime", "noreturn"])
def test_a_parameter_is_not_named_like_a_macro(name, tmp_path):
    programs.kernel(programs.lookup_program(name), {1: TABLE}).export(tmp_path / "libnamed.so")
    headers = [f"-include{header}.h" for header in ("signal", "sys/stat", "stdnoreturn")]
    run("cc", *STRICT, *headers, "-fsyntax-only", tmp_path / "libnamed.h")


def test_export_does_not_ask_the_compiler_about_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -D__builtin_cpu_supports=unknown_to_this_compiler")
    options = {"mcpu": "sapphirerapids" if platform.machine() == "x86_64" else "neoverse-v2"}
    programs.kernel(programs.double_program(), **options).export(tmp_path / "libnovel.so")
    assert opkiln.load(tmp_path / "libnovel.so").explain() == "by hand"


def test_kernels_of_one_library_have_distinct_names_and_one_target(tmp_path):
    kernel = programs.kernel(programs.double_program())
    with pytest.raises(opkiln.Error, match="two functions"):
        kernel.export(tmp_path / "liba.so", also={"a_error": kernel})
    other = programs.kernel(programs.double_program(), mcpu="generic")
    with pytest.raises(opkiln.Error, match="another target"):
        kernel.export(tmp_path / "liba.so", also={"b": other})


def test_text_from_users_never_becomes_code(tmp_path):
    name = '*/ "\n#error é\\ ??/'
    programs.kernel(programs.lookup_program(name), {1: TABLE}).export(tmp_path / "libodd.so")
    run("cc", "-std=c99", *STRICT, "-fsyntax-only", tmp_path / "libodd.h")
    with pytest.raises(IndexError, match=re.escape(name)):
        opkiln.load(tmp_path / "libodd.so")(np.array([1, 99]))


@pytest.mark.parametrize(
    ("compiler", "message"), [("false", "could not link"), ("no-such-cc", "needs a C compiler")]
)
def test_a_failed_export_leaves_the_earlier_files(compiler, message, tmp_path, monkeypatch):
    for name in ("libold.so", "libold.h"):
        (tmp_path / name).write_text("earlier")
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(opkiln.Error, match=message):
        programs.kernel(programs.double_program()).export(tmp_path / "libold.so")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier", "earlier"]


def test_export_into_a_missing_folder(tmp_path):
    with pytest.raises(opkiln.Error, match="cannot write"):
        programs.kernel(programs.double_program()).export(tmp_path / "missing" / "libfresh.so")
    with pytest.raises(opkiln.Error, match="too long"):
        programs.kernel(programs.double_program()).export(tmp_path / f"lib{'x' * 300}.so")
