"""ERNIE: BERT, with an embedding of the task added to the others."""

from typing import Any

from reloom.families.models.bert import bert_family
from reloom.model.config import Config, Derived, Fields, setting
from reloom.model.packing import Rule
from reloom.model.structure import Structure


def _read_tasks(config: Config, fields: Fields) -> Fields:
    used = setting(config, "use_task_id", bool, False)
    return {"task_types": setting(config, "task_type_vocab_size", int, 3) if used else 0}


def _write_tasks(structure: Structure) -> dict[str, Any]:
    return {"use_task_id": structure["task_types"] > 0} | (
        {"task_type_vocab_size": structure["task_types"]} if structure["task_types"] else {}
    )


ERNIE = bert_family(
    "ernie",
    "Ernie",
    prefix="ernie.",
    settings=[Derived(("use_task_id", "task_type_vocab_size"), _read_tasks, _write_tasks)],
    base=[Rule("embeddings.task_type_embeddings", "embedding.tasks")],
    norm_place="post",
    embedding_norm=True,
)
