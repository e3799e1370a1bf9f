"""Runs MaxText's own loader, model, training loop and saver on four simulated devices."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import jax
import maxtext
import numpy as np
from flax import nnx
from flax.linen import logical_axis_rules
from maxtext.common import checkpointing
from maxtext.input_pipeline.synthetic_data_processing import SyntheticDataIterator
from maxtext.trainers.pre_train import train
from maxtext.utils import max_utils, train_utils
from tensorboardX import writer

# Cloud monitoring and distributed start-up are on by default.
_ON_A_CPU = """hardware=cpu skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false
    monitor_step_time_deviation=false enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false
    enable_rolling_window_goodput=false managed_mldiagnostics_on_demand_profiling=false enable_tensorboard=false
    dataset_type=synthetic max_prefill_predict_length=4 async_checkpointing=false save_checkpoint_on_start=false
    remat_policy=none dtype=float32 matmul_precision=highest attention=dot_product enable_dropout=false packing=false
    sparse_matmul=false megablox=false gradient_clipping_threshold=0 sharding_tolerance=1 log_config=false
    jax_cache_dir='' ici_fsdp_parallelism=4"""


def _arguments(flags, run, rows, length):
    given = [*_ON_A_CPU.split(), f"per_device_batch_size={rows // 4}", f"max_target_length={length}"]
    given += [f"base_output_directory={Path(run).parent}", f"run_name={Path(run).name}", *flags]
    latest = {argument.partition("=")[0]: argument for argument in given}
    return ["train", str(Path(maxtext.__file__).parent / "configs/base.yml"), *latest.values()]


def _loaded(flags, run, tokens, save):
    """It loads what the flags name as the training loop does, and may save that again before any step."""
    config, recorder = train.initialize(
        _arguments([*flags, "save_checkpoint_on_start=true"], run, *np.shape(tokens))
    )
    _, manager, _, model, mesh, _, data, *_, state = train_utils.setup_train_loop(config, recorder)
    if save:
        checkpointing.maybe_save_checkpoint(manager, nnx.state(state), config, data, step=0)
        checkpointing.wait_until_finished(manager)
    return config, model, mesh


def logits(flags, run, tokens, save=False, head=0):
    """The heads after the first are those of multi-token prediction."""
    config, model, mesh = _loaded(flags, run, tokens := np.array(tokens), save)
    positions, ones = np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape), np.ones_like(tokens)
    (graph, weights), decoder, heads = nnx.split(model), type(model.decoder), []

    def noting(*arguments, real=decoder.apply_output_head, **keywords):
        heads.append(real(*arguments, **keywords))
        return heads[-1]

    def forward(weights):
        targets = {"decoder_target_tokens": tokens, "decoder_target_mask": ones}
        result = nnx.merge(graph, weights)(tokens, positions, ones, enable_dropout=False, **targets)
        return heads[head] if head else result

    with (
        jax.set_mesh(mesh),
        logical_axis_rules(config.logical_axis_rules),
        patch.object(decoder, "apply_output_head", noting),
    ):
        return np.asarray(jax.jit(forward)(weights)).tolist()


def steps(flags, run, batches, stop):
    """Trains until the step `stop`, on `batches`, and saves. Gives the losses."""
    waiting = [np.array(batch) for batch in batches]

    def next_batch(iterator):
        tokens = waiting.pop(0) if waiting else np.array(batches[-1])
        own = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
        return iterator.batch | {key: jax.device_put(own[key], iterator.batch[key].sharding) for key in own}

    rows, length = waiting[0].shape
    with (
        tempfile.NamedTemporaryFile("r") as metrics,
        patch.object(SyntheticDataIterator, "__next__", next_batch),
        # Without its cloud services, MaxText would keep no log. This one is a file in the run.
        patch.multiple(max_utils, is_decoupled=lambda: False, writer=writer, _TENSORBOARDX_AVAILABLE=True),
    ):
        train.main(
            _arguments([*flags, f"steps={stop}", f"metrics_file={metrics.name}"], run, rows, length - 1)
        )
        return [json.loads(line)["learning/loss"] for line in metrics]


def save_from_two_processes(flags, run, tokens):
    """Each has two of the four devices. They meet on loopback, which is all that this network has."""
    order = json.dumps({"flags": flags, "run": run, "tokens": tokens})
    own = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    processes = [
        subprocess.Popen([sys.executable, __file__, str(number), order], env=own) for number in (0, 1)
    ]
    return [process.wait(600) for process in processes]


if __name__ == "__main__":
    jax.distributed.initialize("127.0.0.1:29500", 2, int(sys.argv[1]))
    _loaded(**json.loads(sys.argv[2]), save=True)
