"""Ordinary PyTorch and JAX scripts as sweeps. They compute on the CPU."""

import os

import pytest

from ..jobs.scripts import printed_by, run_script


def test_a_pytorch_script_with_settings_and_a_spawning_loader(build):
    pytest.importorskip("torch")
    assert printed_by(
        build(1),
        """
        import torch
        torch.backends.fp32_precision = "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cuda.enable_flash_sdp(False)
        torch.set_default_dtype(torch.float64)
        def set_seed(seed):
            torch.manual_seed(seed)
            torch.backends.cudnn.deterministic = True
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return index
        def train():
            set_seed(0)
            backends = torch.backends
            print(backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision)
            print(torch.backends.cuda.flash_sdp_enabled(), torch.ones(1).dtype)
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            loader = torch.utils.data.DataLoader(Rows(), 2, **options)
            return [batch.tolist() for batch in loader]
        print(in_task(train))
        """,
    ) == ["tf32 ieee", "False torch.float64", "[[0, 1], [2, 3]]"]


COMPILE = """
        import jax
        def compile_one(own_cache=None):
            if own_cache:
                jax.config.update("jax_compilation_cache_dir", own_cache)
            events = []
            jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
            jax.jit(lambda x: x * 2)(1.0)
            folder = jax.config.jax_compilation_cache_dir
            return folder, any(event.endswith("cache_hits") for event in events)
        pool = Executor(0.25, max_workers=1, preload="jax")
"""


@pytest.fixture
def with_jax(build):
    pytest.importorskip("jax")
    lab = build(1)
    (temporary := lab.folder / "tmp").mkdir()
    lab.env |= {"JAX_PLATFORMS": "cpu", "TMPDIR": str(temporary)}
    return lab


@pytest.mark.parametrize("end", ["pool.shutdown()", "pass"])
def test_jax_tasks_share_compilations_in_a_private_folder(with_jax, end):
    for name in ("abandoned", "new"):
        (with_jax.folder / f"tmp/gpusession-jax-{name}").mkdir()
    os.utime(with_jax.folder / "tmp/gpusession-jax-abandoned", (0, 0))
    code = f"""
        (folder, first), (_, second) = pool.map(compile_one, [None, None])
        print(first, second, oct(os.stat(folder).st_mode)[-3:])
        {end}
        """
    assert printed_by(with_jax, COMPILE + code) == ["False True 700"]
    left = [path.name for path in with_jax.folder.glob("tmp/gpusession-jax-*")]
    assert left == ["gpusession-jax-new"]


@pytest.mark.parametrize(
    ("setting", "argument", "variables"),
    [
        ("jax.config.update('jax_compilation_cache_dir', 'own')", None, {}),
        ("pass", "own", {}),
        ("pass", None, {"JAX_COMPILATION_CACHE_DIR": "own"}),
    ],
    ids=["in the script", "in the task", "in the environment"],
)
def test_a_users_own_jax_cache_keeps_its_place_and_its_minimum(
    with_jax, setting, argument, variables
):
    code = f"""
        {setting}
        def task():
            folder, _ = compile_one({argument!r})
            return folder, jax.config.jax_persistent_cache_min_compile_time_secs
        print(*pool.submit(task).result())
        """
    assert run_script(with_jax, COMPILE + code, **variables).stdout == "own 1.0\n"
