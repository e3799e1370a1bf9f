"""Reads Meta's ranks, or Mistral's file, by their params.json."""

from dataclasses import replace
from functools import partial

import numpy as np

from reloom.containers.text import json_bytes, read_json
from reloom.errors import ReloomError
from reloom.families import FAMILIES
from reloom.families.placing import read_model
from reloom.families.request import Request
from reloom.layouts.consolidated import ranks
from reloom.layouts.consolidated.folders import PARAMS, rank_file, weight_files
from reloom.layouts.consolidated.names import EMBEDDING, HEAD, SCHEMA, reordered
from reloom.layouts.consolidated.settings import known_beside, resolved, stated_config
from reloom.layouts.consolidated.tokenizer import for_transformers
from reloom.layouts.shards import read_shards
from reloom.layouts.weight_files import read_weights_file
from reloom.model.config import Config
from reloom.model.ledger import Ledger
from reloom.model.model import Model
from reloom.storage.location import Location
from reloom.tensor.checks import same_bits
from reloom.tensor.dtypes import BYTE
from reloom.tensor.lazy import concat
from reloom.tensor.stored import from_array

_FREQUENCIES = "rope.freqs"


def read(path: Location, request: Request, ledger: Ledger) -> Model:
    files = weight_files(path)
    if not (file := files[0].parent / PARAMS).is_file():
        raise ReloomError(f"{file} is missing, and it is the config of Meta's and Mistral's files.")
    params = read_json(file)
    text, pieces = stated_config(params), _pieces(files, ledger)
    if files[0].name == rank_file(0):
        ranks.require_all_ranks(pieces, text["num_attention_heads"] * text["head_dim"], file.parent)
        ledger.remarks.facts["tp"] = len(files)
    known = known_beside(text, file.parent, request)
    text = _shown_by_tensors(pieces, text, known, file.parent) | text
    if (heads := ranks.distinct_kv_heads(pieces, text["head_dim"])) and heads < text["num_key_value_heads"]:
        text["num_key_value_heads"] = heads
    made, ids = for_transformers(request.tokens, text["vocab_size"], ledger.remarks)
    frequencies = next((own[0] for name, own in pieces.items() if name.endswith(_FREQUENCIES)), None)
    config = resolved(params, text, ids | known, frequencies, request, ledger.remarks)
    if not (family := FAMILIES.get(config["model_type"])):
        raise ReloomError(
            f"Consolidated files hold a Llama or one of Mistral's models, not a {config['model_type']}."
        )
    ledger.add(ranks.joined(pieces, family.structure(config), ledger))
    ledger.drop_matching(f"*{_FREQUENCIES}", "the rope's frequencies, which follow from rope_theta")
    model = read_model(ledger, SCHEMA, family, config)
    return replace(
        model,
        weights=reordered(model.weights, model.described("consolidated"), into_pairs=False),
        companions={name: from_array(np.frombuffer(json_bytes(each), BYTE)) for name, each in made.items()},
    )


def _pieces(files: list[Location], ledger: Ledger) -> ranks.Pieces:
    if len(files) > 1:
        return ranks.read_pieces(files, ledger)
    read_file = partial(read_weights_file, ledger=ledger)
    tensors = read_shards(files[0], read_file) if files[0].name.endswith(".json") else read_file(files[0])
    return {name: [tensor] for name, tensor in tensors.items()}


def _shown_by_tensors(
    pieces: ranks.Pieces, text: Config, known: Config, folder: Location
) -> dict[str, int | bool]:
    """Llama 1 and 2 leave the vocabulary's size to their tokenizer, and Llama 3.2 stores its tied head as a copy."""
    words, heads = pieces.get(EMBEDDING), pieces.get(HEAD)
    if not words or len(words[0].shape) != 2:
        raise ReloomError(f"{folder} lacks the matrix {EMBEDDING}.")
    whole = concat(words, int(words[0].shape[1] != text["hidden_size"]))
    may_tie = known.get("tie_word_embeddings") is not False
    is_tied = heads and may_tie and len(heads[0].shape) == 2 and same_bits(concat(heads), whole)
    return {"vocab_size": whole.shape[0], "tie_word_embeddings": bool(is_tied)}
