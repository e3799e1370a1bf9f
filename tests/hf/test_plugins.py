"""A plug-in that is wrong is a refusal that names it. tests/frameworks/plugin installs a right one."""

import pytest

from reloom.families.plugins import plugins
from tests.files import run_main


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import sys; sys.exit(3)", "sys.exit(3)"),
        ("TABLE = decoder_family('heron', 'Heron', qk_nrom=True)", "qk_norm"),
        ("TABLE = decoder_family('heron', 'Heron', [Key('width', 'fnn_size')])", "ffn_size"),
    ],
)
def test_a_faulty_plugin(code, cause, hf_folder, tmp_path, monkeypatch):
    (record := tmp_path / "heron-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: heron\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[reloom.families]\nheron = heron_table:TABLE\n")
    (tmp_path / "heron_table.py").write_text(f"from reloom.extend import Key, decoder_family\n{code}\n")
    monkeypatch.syspath_prepend(tmp_path)
    plugins.cache_clear()  # A failure is not cached, so the next test searches afresh.
    status, _, errors = run_main("convert", hf_folder("qwen2"), tmp_path / "out", "--set", "model_type=heron")
    assert status == 2 and cause in errors and "uninstall heron" in errors
