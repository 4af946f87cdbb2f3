import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from clustercal.compiled import compiled


def double(x):
    return 2 * x


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_is_made_afresh(tmp_path, suffix):
    compiled(double)(1)
    [path] = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert compiled(double)(2) == 4
    again = compiled(double)
    assert again(3) == 6
    assert again.stats.cache_hits


def test_a_full_disk_only_costs_time(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)
    assert compiled(double)(2) == 4
