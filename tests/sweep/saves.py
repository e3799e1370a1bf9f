"""Saves a tiny model as users do, with habits and damage drawn at random, and has transformers judge the output."""

import copy
import json
import random
from collections import Counter

import peft
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import AutoConfig
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

import reloom
from tests.deepspeed.zero import save_zero
from tests.sweep.tiny import for_class, main_class, other_classes, tiny

PREFIXES = ["module.", "_orig_mod.", "model.", "_forward_module.net.", "module._fsdp_wrapped_module."]
INDEX = "model.safetensors.index.json"


class NotBuilt(Exception):
    """transformers builds no model of the type at the sizes of `tiny`."""


@torch.no_grad()
def outputs(model):
    ids = torch.arange(5, 21).view(2, 8)
    answer = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    try:
        found = model(input_ids=ids, **answer)[0]
    except Exception:  # It needs other inputs, so only its tensors are compared.
        return None
    return found if found.isfinite().all() else None


def is_the_same(folder, model, is_damaged=False):
    config = for_class(type(model), AutoConfig.from_pretrained(folder))
    result, info = type(model).from_pretrained(
        folder, config=config, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    got, wanted = result.eval().state_dict(), model.state_dict()
    is_equal = got.keys() == wanted.keys() and all(
        torch.allclose(got[n], wanted[n], atol=1e-5) for n in wanted
    )
    if (before := outputs(model)) is None:
        return is_equal and not info["missing_keys"]
    is_whole = is_damaged or (is_equal and not info["missing_keys"])
    return is_whole and torch.allclose(outputs(result), before, atol=1e-3, rtol=1e-3)


def _state(model, chance, habits):
    state, ties = model.state_dict(), model.all_tied_weights_keys
    if ties:
        habits.append(way := chance.choice(["tied both", "tied first", "tied head"]))
        gone = {"tied both": (), "tied first": ties, "tied head": ties.values()}[way]
        state = {name: tensor for name, tensor in state.items() if name not in gone}
    if chance.random() < 0.5:
        habits.append("stored names")
        state = revert_weight_conversion(model, state)
    return {name: tensor.detach().clone().contiguous() for name, tensor in state.items()}


def _damage(state, chance, habits):
    name = chance.choice([name for name, tensor in state.items() if tensor.ndim and len(tensor) > 1])
    tensor, kind = state.pop(name), chance.choice(["missing", "misnamed", "cut"])
    state |= {"missing": {}, "misnamed": {f"{name}_old": tensor}, "cut": {name: tensor[:-1].clone()}}[kind]
    habits.append(f"{kind} {name}")


def _in_shards(state, folder, chance):
    files = {name: f"model-0000{chance.randint(1, 2)}-of-00002.safetensors" for name in state}
    name = chance.choice(list(state))
    for file in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == file}, folder / file, {"format": "pt"})
    quirk = chance.choice(["overlay", "listed and absent", "none"])
    if quirk == "overlay":
        save_file({name: state[name]}, folder / "model-patch.safetensors", {"format": "pt"})
        files[name] = "model-patch.safetensors"
    files |= {"mtp.gone.weight": files[name]} if quirk == "listed and absent" else {}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _adapted(model, folder, chance):
    """Gives the model as peft merges it."""
    model.save_pretrained(folder.with_name("base"))
    head = model.get_output_embeddings()
    linear = [n for n, m in model.named_modules() if type(m) in (torch.nn.Linear, Conv1D) and m is not head]
    linear = [name for name in linear if not name.endswith(("out_proj", "gate", "router"))]
    stacks = [
        name for name, parameter in model.named_parameters() if parameter.ndim == 3 and ".experts." in name
    ]
    config = peft.LoraConfig(
        r=2,
        lora_alpha=5,
        target_modules="|".join(chance.sample(linear, min(4, len(linear)))),
        target_parameters=stacks[:2] or None,
        init_lora_weights=False,
    )
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return wrapped.merge_and_unload().eval()


def _save(model, folder, chance, habits):
    """Gives the source, the options that a user would give, the model that it holds, and whether it is damaged."""
    habits.append(kind := chance.choice(["file", "shards", "lightning", "dcp", "zero", "adapter"]))
    if kind == "adapter":
        return folder, {"base": folder.with_name("base")}, _adapted(model, folder, chance), False
    model.config.save_pretrained(folder)
    if kind == "zero":
        save_zero(folder, model, chance.choice([2, 3]), 2)
        return folder, {}, model, False
    state = _state(model, chance, habits)
    if is_damaged := chance.random() < 0.4:
        _damage(state, chance, habits)
    if kind == "lightning" or chance.random() < 0.3:
        habits.append(prefix := chance.choice(PREFIXES))
        state = {prefix + name: tensor for name, tensor in state.items()}
    if kind == "lightning":
        torch.save({"epoch": 3, "state_dict": state}, folder / "last.ckpt")
        return folder / "last.ckpt", {}, model, is_damaged
    if kind == "dcp":
        dcp.save({"model": state}, checkpoint_id=folder, no_dist=True)
    elif kind == "shards":
        _in_shards(state, folder, chance)
    else:
        save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder, {}, model, is_damaged


def _case(model, folder, chance, habits):
    try:
        source, options, wanted, is_damaged = _save(model, folder / "in", chance, habits)
    except Exception:
        return "not saved"
    try:
        if chance.random() < 0.15:
            habits.append("through dcp")
            reloom.convert(source, folder / "between", "dcp", check=True, workers=1, **options)
            source, options = folder / "between", {}
        reloom.convert(source, folder / "out", workers=1, **options)
    except reloom.ReloomError as refusal:
        habits += [] if is_damaged else [" ".join(str(refusal).split())[:300]]
        return "damage refused" if is_damaged else "FAULT: refused"
    try:
        if is_the_same(folder / "out", wanted, is_damaged):
            return "damage without effect" if is_damaged else "converted"
    except Exception as error:
        habits.append(repr(error)[:200])
    return "FAULT: another model"


def _survives_saving(model, folder):
    try:
        model.save_pretrained(folder)
        return is_the_same(folder, model)
    except Exception:
        return False


def check(model_type, seed, cases, folder, counts: Counter):
    """Yields a line for each fault."""
    chance = random.Random(f"{model_type} {seed}")
    names = [main_class(model_type), chance.choice([main_class(model_type), *other_classes(model_type)])]
    models = {}
    for name in dict.fromkeys(names):
        try:
            models[name] = tiny(model_type, name)
        except Exception as error:
            if not models:
                raise NotBuilt(model_type) from error
    for number in range(cases):
        name, habits = chance.choice([names[0], *models]), []
        (place := folder / f"{model_type}-{number}").mkdir()
        outcome = _case(models[name], place, chance, habits)
        if outcome.startswith("FAULT") and not _survives_saving(models[name], place / "control"):
            outcome = "not loaded back by transformers itself"
        counts[outcome] += 1
        if outcome.startswith("FAULT"):
            yield f"{outcome}: {model_type} {name}: {'; '.join(habits)}"
