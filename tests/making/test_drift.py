import json
from xml.etree import ElementTree

import pytest
import torch

import reloom
from reloom.compare.heat_map import heat_map
from tests.files import editing_tensors, tensors_in
from tests.making.conftest import TEXT, run, trained_tokenizer
from tests.models import loaded


def joined(folder, part=""):
    return torch.cat([t.flatten() for name, t in sorted(tensors_in(folder).items()) if part in name]).double()


def test_the_figures_are_torchs(family, tmp_path):
    base, a, b = family("qwen3_moe", 2)
    with editing_tensors(b) as tensors:
        tensors |= {name: tensor for name, tensor in tensors_in(a).items() if "layers.2.self_attn" in name}
    reloom.convert(b, tmp_path / "run", "megatron", tp=2, ep=2)
    done = run("diff", a, tmp_path / "run", "--drift", "--base", base, "--json")
    drift = json.loads(done.stdout)["drift"]
    assert done.returncode == 1 and drift["cells"]["layers.2"]["attention.key"]["changed"] == 0
    for found, part in (
        (drift["total"], ""),
        (drift["by_layer"]["layers.2"], "layers.2."),
        (drift["by_kind"]["attention.query"], "q_proj"),
        (drift["cells"]["outside"]["embedding.words"], "embed"),
    ):
        start, x, y = (joined(folder, part) for folder in (base, a, b))
        wanted = {
            "values": len(x),
            "relative_norm": (y - x).norm() / x.norm(),
            "cosine": torch.cosine_similarity(x, y, 0),
            "changed": (x != y).double().mean(),
            "a_from_base": (x - start).norm() / start.norm(),
            "b_from_base": (y - start).norm() / start.norm(),
            "cosine_of_changes": torch.cosine_similarity(x - start, y - start, 0),
        }
        assert found == pytest.approx({name: float(value) for name, value in wanted.items()})


def test_across_another_vocabulary(hf_folder, tmp_path):
    source = hf_folder("llama")
    old = trained_tokenizer(source, 45)
    new = trained_tokenizer(tmp_path / "new", 60, specials=("</s>", "<s>", "<pad>"), text=TEXT[40:] + " a a")
    reloom.edit(source, tmp_path / "larger", vocab_size=120)
    reloom.edit(source, tmp_path / "other", tokenizer=tmp_path / "new")
    for name, rows in (("larger", 101), ("other", len(old.get_vocab().keys() & new.get_vocab().keys()))):
        drift = reloom.diff(source, tmp_path / name, drift=True).drift
        assert drift.total.changed == 0
        assert drift.rows_compared == {"embedding.words.weight": rows, "lm_head.output.weight": rows}


def texts_in(svg):
    return {"".join(each.itertext()) for each in ElementTree.fromstring(svg).iterfind(".//{*}text")}


def test_the_table_and_the_heat_map(family, tmp_path):
    base, tuned = family("llama", 1)
    printed = run("diff", base, tuned, "--drift", "--svg", tmp_path / "map.svg").stdout
    assert "layers.11" in printed and "mlp.down" in printed and len(printed.splitlines()) < 45
    assert {"layers.11", "mlp.down", "outside"} <= texts_in((tmp_path / "map.svg").read_text())
    assert "$\\x{$<b>?" in texts_in(heat_map({"$\\x{$<b>\0": {"kind": 0.0}}))
    assert "must end in .svg" in run("diff", base, tuned, "--svg", base / "config.json").stderr


def test_verify_on_a_text(family, tmp_path):
    base, tuned = family("llama-tied", 1)
    ids = torch.tensor([trained_tokenizer(base, 45).encode(TEXT[:70])])
    (tmp_path / "text").write_text(TEXT[:70], encoding="utf-8-sig")
    done = run("verify", base, tuned, "--text", tmp_path / "text", "--json")
    with torch.no_grad():
        a, b = (loaded(folder)(ids, labels=ids) for folder in (base, tuned))
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=o.logits) for o in (a, b))
    )
    found = json.loads(done.stdout)["predictions"]
    assert found["kl_divergence"] == pytest.approx(float(divergence.mean()), rel=1e-4)
    assert found["top_token_agreement"] == pytest.approx(
        float((a.logits.argmax(-1) == b.logits.argmax(-1)).float().mean())
    )
    assert (
        found["losses"] == pytest.approx([float(a.loss), float(b.loss)])
        and found["positions"] == ids.shape[1]
    )
    trained_tokenizer(tuned, 60)
    assert "different tokens" in run("verify", base, tuned, "--text", tmp_path / "text").stderr
