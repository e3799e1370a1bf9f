"""Trains on two FSDP2 ranks, and saves through NeMo Automodel's own recipe base and checkpointer.

Its recipes build their model on a GPU, so the model is built here, from Automodel's own class where a job names one.
"""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from nemo_automodel.components._peft.lora import PeftConfig, apply_lora_to_linear_modules
from nemo_automodel.components.checkpoint.config import CheckpointingConfig
from nemo_automodel.components.config.loader import ConfigNode
from nemo_automodel.components.optim.scheduler import OptimizerParamScheduler
from nemo_automodel.recipes.base_recipe import BaseRecipe
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard

RANKS = 2
torch.cuda.current_device = lambda: 0  # Its mixtures name a GPU for their rope, which `built` takes back.


def built(job):
    if "class" not in job:
        return transformers.AutoModelForCausalLM.from_pretrained(job["base"], experts_implementation="eager")
    module, _, name = job["class"].rpartition(".")
    own = getattr(importlib.import_module(f"nemo_automodel.components.models.{module}.model"), name)
    config = transformers.AutoConfig.from_pretrained(job["base"])
    config.name_or_path = job["base"]
    model = own(config).float()
    if hasattr(model.model.rotary_emb, "device"):
        model.model.rotary_emb.device = torch.device("cpu")
    stored = load_file(f"{job['base']}/model.safetensors")
    adapter = getattr(model, "state_dict_adapter", None)
    model.load_state_dict(
        adapter.from_hf(stored) if adapter else stored, strict=not config.tie_word_embeddings
    )
    return model


def train(rank, job):
    torch.manual_seed(0)
    recipe, model, tokens = BaseRecipe(), built(job), torch.tensor(job["tokens"])
    recipe.peft_config = PeftConfig(**job["peft"], use_memory_efficient_lora=False) if "peft" in job else None
    if recipe.peft_config:
        apply_lora_to_linear_modules(model, recipe.peft_config)
    # Each rank holds half of the experts, which the checkpointer finds by the axis's name.
    mesh = torch.distributed.init_device_mesh("cpu", (RANKS,), mesh_dim_names=("ep",))
    fully_shard(model, mesh=mesh, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], lr=0.02, weight_decay=0.1
    )
    scheduler = OptimizerParamScheduler(
        optimizer, 0.002, 0.02, 0.001, 1, 9, "cosine", 0.1, 0.1, 9, "constant"
    )
    recipe.model, recipe.optimizer, recipe.lr_scheduler = model, [optimizer], [scheduler]
    recipe.cfg = ConfigNode({"model": {"pretrained_model_name_or_path": job["base"]}})
    recipe.step_scheduler = SimpleNamespace(is_last_step=False)
    settings = CheckpointingConfig(
        checkpoint_dir=job["run"], model_repo_id=job["base"], is_peft="peft" in job, **job.get("saving", {})
    )
    recipe.checkpointer = settings.build(rank, 0, 0)
    for step in range(3):
        logits = model(tokens).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(1)
        if step:
            recipe.step_scheduler.is_last_step = step == 2
            recipe.save_checkpoint(0, 8 + step, 1.0)
            with torch.no_grad():
                kept = {"logits": model(tokens).logits, "lr": optimizer.param_groups[0]["lr"]}
            whole = StateDictOptions(full_state_dict=True)
            kept["state"] = get_optimizer_state_dict(model, optimizer, options=whole)["state"]
            if rank == 0:
                torch.save(kept, f"{job['run']}.{8 + step}")


def on_rank(rank, jobs):
    store = Path(jobs[0]["run"]).with_name("store")
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    for job in jobs:
        train(rank, job)
    torch.distributed.destroy_process_group()


torch.multiprocessing.start_processes(on_rank, (json.loads(sys.argv[1]),), RANKS, start_method="fork")
