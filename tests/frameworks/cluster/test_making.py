"""`merge`, `edit` and `extract` give the same result between buckets, on Ray, and after an interruption."""

import pytest
from safetensors.torch import load

import reloom
from benchmarks.synthetic import hf_shapes, write_hf
from tests.frameworks.cluster.objects import objects, same
from tests.frameworks.cluster.test_ray import cluster  # noqa: F401
from tests.resilience.helpers import weights

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 20_000,
    "hidden_size": 512,
}
CONFIG |= {"intermediate_size": 1152, "num_hidden_layers": 1, "num_attention_heads": 8}
CALLS = {
    "ties": lambda base, a, b, out, **how: reloom.merge(
        [a, b], out, method="ties", base=base, dtype="fp32", **how
    ),
    "dare": lambda base, a, b, out, **how: reloom.merge([a, b], out, method="dare", base=base, **how),
    "edit": lambda base, a, b, out, **how: reloom.edit(
        a, out, vocab_size=60_000, layers=[0, 0], experts=3, experts_per_token=2, **how
    ),
    "extract": lambda base, a, b, out, **how: reloom.extract(a, out, base=base, rank=4, **how),
}


@pytest.fixture(scope="module")
def sources(s3, tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    folders = [write_hf(root / f"source-{n}", CONFIG, hf_shapes(CONFIG), seed=n) for n in range(3)]
    s3.put(f"{root}/", "bucket/making", recursive=True)
    return folders, [f"s3://bucket/making/{folder.name}" for folder in folders]


@pytest.mark.parametrize("name", CALLS)
def test_the_same_result(cluster, s3, prefix, sources, tmp_path, name):  # noqa: F811
    def stop_early(step, done, total):
        if step == "Writing" and done > total / 4:
            raise KeyboardInterrupt

    (folders, urls), call = sources, CALLS[name]
    call(*folders, tmp_path / "wanted", workers=1)
    assert call(*urls, prefix, dry_run=True).files and not s3.find(prefix)
    with pytest.raises(KeyboardInterrupt):
        call(*urls, prefix, check=True, progress=stop_early)
    call(*urls, prefix, check=True, resume=True, ray=cluster.address)
    written, wanted = objects(s3, prefix), weights(tmp_path / "wanted")
    if name != "extract":
        assert same(*({"weights": files["model.safetensors"]} for files in (written, wanted)))
        return
    # The last digits of the factors depend on the number of BLAS's threads.
    found, expected = (load(files["adapter_model.safetensors"]) for files in (written, wanted))
    for key in (key for key in expected if "lora_A" in key):
        ours, theirs = (own[key.replace("lora_A", "lora_B")] @ own[key] for own in (found, expected))
        assert float(ours.norm()) == pytest.approx(float(theirs.norm()), rel=1e-3)
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
