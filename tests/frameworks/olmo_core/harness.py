"""Runs under the real OLMo-core: its loader, its saver and its trainer. Each call is served by a fresh fork."""

import dataclasses
import json
import os
import pickle
import pkgutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from olmo_core.data import DataCollator, NumpyFSLDataLoader, NumpyFSLDataset, TokenizerConfig
from olmo_core.distributed.checkpoint import load_model_and_optim_state, save_model_and_optim_state
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import Scheduler
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import Callback, CheckpointerCallback, ConfigSaverCallback
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig

from tests.frameworks.olmo_core import native, on_cpu
from tests.frameworks.resuming import course

TOKENIZER = TokenizerConfig(vocab_size=101, eos_token_id=100, pad_token_id=99)


def fields_of(names):
    return [{field.name for field in dataclasses.fields(pkgutil.resolve_name(name))} for name in names]


def rates_of(scheduler, peak, positions, end):
    scheduler = Scheduler.from_dict(scheduler)
    saved = json.loads(json.dumps(scheduler.as_config_dict()))
    return saved, [scheduler.get_lr(peak, position, end) for position in positions]


@torch.no_grad()
def logits(folder, tokens):
    experiment = json.loads((folder / "config.json").read_text())
    TokenizerConfig.from_dict(experiment["dataset"]["tokenizer"])
    model = TransformerConfig.from_dict(experiment["model"]).build().eval()
    load_model_and_optim_state(folder / "model_and_optim", model)
    return model(tokens).numpy()


@torch.no_grad()
def save_native(name, folder, tokens):
    model = (config := native.MODELS[name]()).build().eval()
    torch.manual_seed(0)
    for key, tensor in model.state_dict().items():
        tensor.copy_(torch.randn(tensor.shape) * 0.2 + key.endswith("norm.weight"))
    save_model_and_optim_state(folder / "model_and_optim", model)
    experiment = {"model": config.as_config_dict(), "dataset": {"tokenizer": TOKENIZER.as_config_dict()}}
    (folder / "config.json").write_text(json.dumps(experiment))
    return model(tokens).numpy()


@dataclasses.dataclass
class _Losses(Callback):
    def post_attach(self):
        self.found = {}

    def log_metrics(self, step, metrics):
        self.found |= {step: metrics["train/CE loss"]} if "train/CE loss" in metrics else {}


def _loader(work):
    """It gives the course's batches in order, so the trainer's position decides which comes next."""
    file = work / f"tokens{get_rank()}.npy"
    torch.cat([course.batch(step) for step in range(course.STEPS)]).numpy().astype(np.uint16).tofile(file)
    dataset = NumpyFSLDataset(
        file, sequence_length=course.LENGTH, pad_token_id=99, eos_token_id=100, vocab_size=101
    )
    return NumpyFSLDataLoader(
        dataset,
        collator=DataCollator(pad_token_id=99),
        global_batch_size=course.BATCH * course.LENGTH,
        work_dir=work,
        shuffle=False,
        dp_world_size=get_world_size(),
        dp_rank=get_rank(),
        fs_local_rank=get_rank(),
    )


def train(experiment, load, run, stop, **loading):
    """The losses up to the step `stop`, and the count of tokens. It saves in `run` at every third step."""
    module = TransformerTrainModuleConfig.from_dict(experiment["train_module"])
    module.max_sequence_length = module.rank_microbatch_size = course.LENGTH
    module.rank_microbatch_size *= course.BATCH // get_world_size()
    if get_world_size() > 1:
        module.dp_config = TransformerDataParallelConfig(name=DataParallelType.fsdp)
    model = TransformerConfig.from_dict(experiment["model"])
    (work := run.with_name(f"{run.name}-work")).mkdir(exist_ok=True)
    trainer = TrainerConfig(
        save_folder=str(run),
        work_dir=str(work),
        load_path=str(load),
        max_duration=Duration.steps(course.STEPS),
        hard_stop=Duration.steps(stop),
        metrics_collect_interval=1,
        async_bookkeeping=False,
        callbacks={
            "checkpointer": CheckpointerCallback(
                save_interval=3, save_async=False, pre_train_checkpoint=False
            ),
            "config_saver": ConfigSaverCallback(),
            "losses": _Losses(),
        },
        **loading,
    ).build(module.build(model.build(init_device="meta")), _loader(work))
    trainer.callbacks["config_saver"].config = {
        "model": model.as_config_dict(),
        "dataset": {"sequence_length": course.LENGTH, "tokenizer": TOKENIZER.as_config_dict()},
        "data_loader": {"global_batch_size": course.BATCH * course.LENGTH},
        "train_module": module.as_config_dict(),
    }
    trainer.fit()
    return list(trainer.callbacks["losses"].found.values()), trainer.global_train_tokens_seen


def _answer(file, function, arguments, keywords):
    os.environ |= {"LOCAL_RANK": os.environ.get("RANK", "0"), "LOCAL_WORLD_SIZE": str(get_world_size())}
    result = globals()[function](*arguments, **keywords)
    if get_rank() == 0:
        file.write_bytes(pickle.dumps((None, result)))


def _serve(answers):
    while sys.stdin.buffer.peek(1):
        *call, ranks = pickle.load(sys.stdin.buffer)
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "answer")
            try:
                if ranks:
                    course.on_gloo_ranks(ranks, _answer, file, *call)
                else:
                    torch.multiprocessing.start_processes(
                        lambda _, *given: _answer(*given), (file, *call), start_method="fork"
                    )
                answers.write(file.read_bytes())
            except Exception:
                pickle.dump((traceback.format_exc(), None), answers)
        answers.flush()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    on_cpu.install()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing which it prints is taken for an answer
    _serve(answers)
