"""Compiling for a GPU, and the cache on disk, neither of which needs one."""

import pytest

from outboard_kernels.backend import DeviceFailed
from outboard_kernels.cuda.fixed import read_source

nvrtc = pytest.importorskip("outboard_kernels.cuda.compiling.nvrtc")

SOURCE = read_source("clock.cu")


@pytest.fixture
def compiled(monkeypatch):
    """The architectures that have been compiled for."""
    calls, compile_cubin = [], nvrtc.compile_cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *a: calls.append(a[1]) or compile_cubin(*a))
    return calls


def test_a_wrong_kernel_is_refused_with_the_compilers_words():
    with pytest.raises(DeviceFailed, match='"misspelt" is undefined'):
        nvrtc.compile_cubin(SOURCE.replace("nanoseconds()", "misspelt()"), "sm_90")


def test_a_kernel_is_compiled_once_for_each_architecture(tmp_path, compiled):
    a, b, again = (nvrtc.KernelCache(tmp_path, f"sm_{n}").cubin(SOURCE) for n in (90, 80, 90))
    assert a.startswith(b"\x7fELF")
    assert again == a != b
    assert compiled == ["sm_90", "sm_80"]


@pytest.mark.parametrize("kept_bytes", [0, 20, 500])
def test_a_torn_file_is_compiled_again(tmp_path, compiled, kept_bytes):
    cache = nvrtc.KernelCache(tmp_path, "sm_90")
    whole = cache.cubin(SOURCE)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert cache.cubin(SOURCE) == cache.cubin(SOURCE) == whole
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    assert nvrtc.KernelCache(tmp_path / "file/kernels", "sm_90").cubin(SOURCE)


def test_only_the_newest_kernels_are_kept(tmp_path, monkeypatch, compiled):
    monkeypatch.setattr(nvrtc, "_KEPT_KERNELS", 1)
    for source in (SOURCE, SOURCE + " ", SOURCE + " ", SOURCE + " ", SOURCE):
        nvrtc.KernelCache(tmp_path, "sm_90").cubin(source)
    assert len(compiled) == 3
