"""A run goes from torch to Megatron-Bridge and back, and its losses are those of an unbroken one."""

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import reloom
from tests.frameworks.bridge.judge import bridge_calls
from tests.frameworks.bridge.test_families import eager, overrides_for
from tests.frameworks.resuming import course
from tests.frameworks.resuming.test_savers import resumed
from tests.models import saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def unbroken(start, save, frozen=()):
    """Nine losses. It saves after the third step."""
    model = eager(start).train()
    model.get_input_embeddings().padding_idx = None  # Megatron trains that row like any other.
    for module in frozen:
        getattr(model.model, module).requires_grad_(False)
    scheduler = course.schedule(optimizer := course.adamw(model))
    for step, tokens in enumerate(map(course.batch, range(9))):
        if step == 3:
            weights, state = get_state_dict(model, optimizer)
            dcp.save(
                {"model": weights, "optim": state, "scheduler": scheduler.state_dict()}, checkpoint_id=save
            )
        (loss := course.loss_of(model(tokens).logits, tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        yield loss.item()


@pytest.mark.parametrize("reshardable", [False, True], ids=["dp_reshardable", "fully_reshardable"])
@pytest.mark.parametrize("recipe", ["qwen3", "gemma3_text", "nemotron_h", "qwen3_5_text"])
def test_the_run_goes_on_in_bridge_and_after_it(recipe, reshardable, tmp_path):
    start = saved(tmp_path / "start", recipe, vocab_size=128, pad_token_id=None)
    wanted = list(unbroken(start, tmp_path / "torch"))
    options = {"for_": "bridge", "pad_vocab_multiple": 64, "global_batch_size": course.BATCH}
    reloom.convert(
        tmp_path / "torch", tmp_path / "there", "megatron", config=start, optimizer=True, **options
    )
    stretch = {"start": 3, "stop": 6, "save": tmp_path / "bridge", "reshardable": reshardable}
    losses, found = bridge_calls(
        f"{__package__}.harness.resuming:take",
        2,
        checkpoint=tmp_path / "there",
        sizes=overrides_for(recipe, 2),
        **stretch,
    )[-1]
    assert found == (3, 3 * course.BATCH)
    assert losses == pytest.approx(wanted[3:6], abs=1e-4)
    later = resumed(tmp_path / "bridge", start, tmp_path / "back", range(6, 9), course.adamw)
    assert list(later) == pytest.approx(wanted[6:], abs=1e-4)


def test_a_vision_model_whose_tower_is_frozen(tmp_path):
    start, frozen = tmp_path / "start", ["vision_tower", "multi_modal_projector"]
    reloom.edit(
        saved(tmp_path / "odd", "gemma3"), start, vocab_size=128
    )  # Rows of padding would add to the loss.
    wanted = list(unbroken(start, tmp_path / "torch", frozen))
    options = {"config": start, "optimizer": True, "check": True}
    reloom.convert(
        tmp_path / "torch",
        tmp_path / "there",
        "megatron",
        global_batch_size=course.BATCH,
        pad_vocab_multiple=64,
        **options,
    )
    stretch = {"start": 3, "stop": 6, "save": tmp_path / "bridge", "reshardable": False, "frozen": frozen}
    sizes = overrides_for("gemma3", 2)
    take = f"{__package__}.harness.resuming:take"
    losses, _ = bridge_calls(take, 2, checkpoint=tmp_path / "there", sizes=sizes, **stretch)[-1]
    assert losses == pytest.approx(wanted[3:6], abs=1e-4)
    reloom.convert(tmp_path / "bridge", tmp_path / "back", "dcp", **options)
    found = reloom.diff(tmp_path / "torch", tmp_path / "back", config=start)
    assert found.tensors and not any(each.name.startswith("vision") for each in found.tensors)
