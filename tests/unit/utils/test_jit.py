"""The cache of compiled Numba kernels."""

import subprocess
import sys

from tests.helpers.cache_corruption import CORRUPTIONS


def test_a_truncated_numba_cache_is_rebuilt(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "from semlink.utils.jit import compile_cached\n"
        "@compile_cached()\n"
        "def double_value(x): return 2 * x\n"
        "@compile_cached()\n"
        "def triple_value(x): return 3 * x\n"
        "print([(kernel(2), len(kernel.stats.cache_hits)) for kernel in (double_value, triple_value)])\n"
    )

    def run_kernels():
        return subprocess.check_output([sys.executable, tmp_path / "kernels.py"], text=True).strip()

    run_kernels()
    (index_file,) = tmp_path.rglob("*double_value*.nbi")
    (data_file,) = tmp_path.rglob("*triple_value*.nbc")
    CORRUPTIONS["empty"](index_file)
    CORRUPTIONS["half"](data_file)
    assert run_kernels() == "[(4, 0), (6, 0)]"
    assert run_kernels() == "[(4, 1), (6, 1)]"
