import pytest
import torch
from transformers import AutoConfig, AutoModel

import reloom
from reloom.bettertransformer import BetterTransformer, BetterTransformerManager
from tests.fusion.test_types import SERVED_BY_BETTERTRANSFORMER
from tests.fusion.tiny import assert_agree, run, text, tiny

SERVED = set(SERVED_BY_BETTERTRANSFORMER.split())


def test_transform_in_place_and_reverse():
    model = tiny()
    assert BetterTransformer.transform(model) is model
    assert model.use_bettertransformer
    assert reloom.fusion_report(model).fused
    assert BetterTransformer.reverse(model) is model
    assert not hasattr(model, "use_bettertransformer")
    assert not reloom.fusion_report(model).fused


def test_keeping_the_original():
    model = tiny()
    fused = BetterTransformer.transform(model, keep_original_model=True)
    assert reloom.fusion_report(fused).fused
    assert not reloom.fusion_report(model).fused
    assert_agree(model, fused, real_only=True)
    assert not run(fused, **text())[0][0, 7:].any()


@pytest.mark.parametrize(
    ("model_type", "head"), [("bert", "ForQuestionAnswering"), ("t5", "ForTextEncoding")]
)
def test_no_zeros_where_the_model_reads_them_or_optimum_left_none(model_type, head):
    model = tiny(model_type, head)
    assert_agree(model, BetterTransformer.transform(model, keep_original_model=True))


@pytest.mark.parametrize(("model_type", "error"), [("glpn", ValueError), ("convbert", NotImplementedError)])
def test_refusals_have_the_types_that_callers_catch(model_type, error):
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(model_type))
    with pytest.raises(error, match=model_type) as caught:
        BetterTransformer.transform(model)
    assert isinstance(caught.value, reloom.ReloomError)


def test_the_manager_gives_the_old_answers():
    manager = BetterTransformerManager
    names = {*SERVED, "deberta-v2", "glpn", "unheard-of"}
    assert set(filter(manager.supports, names)) == {*SERVED, "deberta-v2"}
    assert set(filter(manager.cannot_support, names)) == {"glpn"}
    both = {"blenderbot", "bloom", "codegen", "gpt2", "gptj", "gpt_neo", "gpt_neox", "opt", "pegasus", "t5"}
    assert names - set(filter(manager.requires_nested_tensor, names)) == both | {"bark"}
    assert names - set(filter(manager.requires_strict_validation, names)) == both | {"blip-2"}
