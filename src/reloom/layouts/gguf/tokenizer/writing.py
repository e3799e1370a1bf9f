"""Gives the keys of a model's tokenizer: its tokens, which of them start and end a text, and its chat templates."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from reloom.errors import ReloomError, some
from reloom.layouts.gguf.differences import OTHER_TOKENIZER
from reloom.layouts.gguf.tokenizer import keys as names
from reloom.layouts.gguf.tokenizer.definitions import Definition, definition_of
from reloom.layouts.gguf.tokenizer.keys import (
    BYTE_TOKEN,
    CONTROL,
    NORMAL,
    PREFIX,
    SPACE,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
)
from reloom.layouts.gguf.tokenizer.models import BYTE_TEXTS, Vocabulary, kind_of, model_keys
from reloom.layouts.gguf.tokenizer.splitting import steps_of
from reloom.model.family import TEXT_CONFIG
from reloom.model.model import Model
from reloom.model.remarks import Remarks
from reloom.model.tokens import (
    GENERATION_CONFIG,
    MORE_TEMPLATES,
    NO_TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    Tokens,
    listed,
    mapping,
)

# llama.cpp stops at these whether or not a key names them.
_KNOWN_ENDS = """<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <end_of_turn> <|endoftext|>
    <|end_of_text|> <EOT> <eos> <turn|> <|tool_response>"""
# llama.cpp leaves special tokens out of a reply, but its parser of Gemma 4's replies must see these.
_SHOWN = '<|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
_USUAL_TEXTS = {
    "WordPiece": {"unk_token": "[UNK]", "bos_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]"}
    | {"mask_token": "[MASK]"},
    "BPE": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "bytes": {"eos_token": "<|endoftext|>"},
    "Unigram": {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"},
}


def tokenizer_keys(model: Model, architecture: str, remarks: Remarks) -> dict[str, Any]:
    tokens, rows, stated = model.tokens, model.described("gguf")["vocab_size"], _stated_ids(model)
    keys = {f"{architecture}.decoder_start_token_id": first for first in stated["decoder_start"][:1]}
    if not tokens.has_vocabulary:
        remarks.note(f"{NO_TOKENIZER} Without one, llama.cpp takes only token ids.")
    elif (definition := definition_of(tokens)) is None:
        found = some(sorted(VOCABULARIES.intersection(tokens.files)))
        remarks.differ(
            OTHER_TOKENIZER, f"reloom cannot read {found}. Save the tokenizer as a tokenizer.json."
        )
    else:
        return keys | _keys(definition, tokens, rows, stated, architecture, remarks) | _templates(tokens)
    return keys | {PREFIX + "model": "none"}


def _stated_ids(model: Model) -> dict[str, list[int]]:
    config, rows = model.hf_config(), model.described("gguf")["vocab_size"]
    places = model.tokens.content(GENERATION_CONFIG), config, mapping(config.get(TEXT_CONFIG))
    return {
        role: [
            n
            for place in places
            for n in listed(place.get(f"{role}_token_id"))
            if type(n) is int and 0 <= n < rows
        ]
        for role in ("bos", "eos", "decoder_start")
    }


def _keys(
    definition: Definition,
    tokens: Tokens,
    rows: int,
    stated: Mapping[str, list[int]],
    architecture: str,
    remarks: Remarks,
) -> dict[str, Any]:
    model = mapping(definition.get("model"))
    texts, added = _texts(definition, rows, remarks)
    ids = _special_ids(texts, tokens, model)
    added = {
        number: {"special": True} for number in ids.values()
    } | added  # transformers takes these whole too.
    ids = {role: own[0] for role in ("bos_token", "eos_token") if (own := stated[role[:3]])} | ids
    starts, ends = _affixes(definition, tokens.content(TOKENIZER_CONFIG), ids)
    vocabulary = Vocabulary(definition, texts, added, bool(tokens.chat_template), remarks)
    keys = model_keys(vocabulary, architecture, bool(starts))
    if keys["model"] == "none":
        return {PREFIX + "model": "none"}

    is_bert = keys["model"] == "bert"
    if (
        len(starts) > 1
        or len(ends) > 1
        or (is_bert and not (starts and ends))
        or max([0, *starts, *ends]) >= rows
    ):
        vocabulary.differ(f"llama.cpp cannot put the tokens {starts} before a text and {ends} after it.")
    ids |= {
        role: own[0]
        for role, own in (("bos_token", starts), ("sep_token" if is_bert else "eos_token", ends))
        if own
    }
    keys |= {names.ROLES[role]: number for role, number in ids.items()}
    if not is_bert:
        keys |= {"add_bos_token": bool(starts), "add_eos_token": bool(ends)}
        keys |= _end_keys([*listed(ids.get("eos_token")), *stated["eos"]], vocabulary)
        if keys["model"] == "gpt2" and "eos_token_id" in keys:  # Otherwise llama.cpp takes token 11.
            keys.setdefault("bos_token_id", keys["eos_token_id"])
    types = _types(vocabulary, added, ids.get("unk_token"), keys["model"])
    keys |= {"tokens": texts, "token_type": np.array(types, np.int32)}
    return {PREFIX + key: value for key, value in keys.items()} | _stripping(added, vocabulary)


def _texts(
    definition: Definition, rows: int, remarks: Remarks
) -> tuple[list[str], dict[int, dict[str, Any]]]:
    """Gives a text for each row of the embedding, and the added tokens by their ids."""
    vocabulary = mapping(definition.get("model")).get("vocab")
    if isinstance(vocabulary, list):
        vocabulary = {
            str(text): number for number, entry in enumerate(vocabulary) for text in listed(entry)[:1]
        }
    added = {token["id"]: token for token in definition["added_tokens"]}
    texts, beyond = [""] * rows, set[str]()
    for pairs in mapping(vocabulary).items(), ((token["content"], number) for number, token in added.items()):
        for text, number in pairs:
            if type(number) is not int or number < 0:
                raise ReloomError(f"The tokenizer gives {text!r:.80} the id {number!r:.40}.")
            if number < rows:
                texts[number] = text
            else:
                beyond.add(text)
    if beyond:
        remarks.note(f"The model has no row for the tokens {some(sorted(beyond))}, so they are left out.")
    return texts, {number: token for number, token in added.items() if number < rows}


def _special_ids(texts: list[str], tokens: Tokens, model: Mapping[str, Any]) -> dict[str, int]:
    """Gives the tokens that the tokenizer's files name for a role, or else those that its class usually has."""
    kind = kind_of(model)
    usual = _USUAL_TEXTS.get("bytes" if kind == "BPE" and not model.get("byte_fallback") else kind, {})
    named = {role: tokens.special_text(role) or usual.get(role) for role in names.ROLES}
    named["unk_token"] = model.get("unk_token") or named["unk_token"]
    if kind == "WordPiece":
        named["bos_token"] = tokens.special_text("cls_token") or usual["bos_token"]
    ids = {role: texts.index(text) for role, text in named.items() if text and text in texts}
    return ids | ({"unk_token": n} if type(n := model.get("unk_id")) is int and 0 <= n < len(texts) else {})


def _affixes(
    definition: Definition, config: Mapping[str, Any], ids: Mapping[str, int]
) -> tuple[list[int], list[int]]:
    """Gives the tokens that are put before a text, and after it."""
    from_config = "post_processor" not in definition
    sides: tuple[list[Any], list[Any]] = [], []
    if from_config:
        kind = mapping(definition.get("model"))
        is_bert, is_t5 = kind.get("type") == "WordPiece", kind.get("type") == "Unigram"
        sides[0].extend(
            listed(ids.get("bos_token")) if config.get("add_bos_token", is_bert or "scores" in kind) else ()
        )
        last = ids.get("sep_token" if is_bert else "eos_token")
        sides[1].extend(listed(last) if config.get("add_eos_token", is_bert or is_t5) else ())
    for step in steps_of(definition.get("post_processor")):
        for side, key in zip(sides, ("cls", "sep"), strict=True):
            side += listed(step.get(key))[1:]
        side = sides[0]
        for piece in map(mapping, listed(step.get("single"))):
            name = str(mapping(piece.get("SpecialToken")).get("id"))
            side += listed(mapping(mapping(step.get("special_tokens")).get(name)).get("ids"))
            side = sides[1] if "Sequence" in piece else side
    if not all(type(number) is int and number >= 0 for side in sides for number in side):
        raise ReloomError("The tokenizer's post_processor names a token that has no id.")
    return sides


def _end_keys(ends: list[int], vocabulary: Vocabulary) -> dict[str, int]:
    if not ends:
        vocabulary.differ(
            "No end token is stated, and llama.cpp would choose one. Give --set eos_token_id=N."
        )
    first, *others = list(dict.fromkeys(ends)) or [0]
    known = [number for number in others if vocabulary.texts[number] in _KNOWN_ENDS.split()]
    others = [number for number in others if number not in known]
    if lost := others[len(names.END_KEYS) - 1 :]:
        vocabulary.differ(f"llama.cpp has keys for three end tokens, and would not stop at {some(lost)}.")
    return dict(zip(names.END_KEYS, [first, *others, *known], strict=False)) if ends else {}


def _types(vocabulary: Vocabulary, added: Mapping[int, Any], unknown: int | None, model: str) -> list[int]:
    """It also names the rows that have no token, or that repeat one, since llama.cpp wants each text once."""
    texts, marks_spaces = vocabulary.texts, model in ("llama", "gemma4")
    types = [NORMAL] * len(texts)
    for number, token in added.items():
        if token.get("special") and texts[number] not in _SHOWN.split():
            types[number] = UNKNOWN if number == unknown and model in ("llama", "t5") else CONTROL
        # Only a normal token's marks are read as spaces.
        elif not marks_spaces or texts[number].strip(SPACE):
            types[number] = USER_DEFINED
    last, bytes_ = (
        {text: number for number, text in enumerate(texts)},
        set(BYTE_TEXTS if marks_spaces else ()),
    )
    for number, text in enumerate(texts):
        if not text or last[text] != number:
            texts[number], types[number] = f"[PAD{number}]", UNUSED
        elif text in bytes_:
            types[number] = BYTE_TOKEN
    return types


def _stripping(added: Mapping[int, Mapping[str, Any]], vocabulary: Vocabulary) -> dict[str, str]:
    """Only a mask is meant to take the space before it, and llama.cpp fills no masks."""
    texts = {vocabulary.texts[number]: token for number, token in added.items()}
    stripping = {text for text, token in texts.items() if token.get("rstrip")}
    is_like_phi3 = {
        "</s>",
        *names.UNSTRIPPED,
    } <= texts.keys() and stripping == texts.keys() - names.UNSTRIPPED
    flags = ("lstrip", "single_word") if is_like_phi3 else ("lstrip", "single_word", "rstrip")
    odd = [text for text, token in texts.items() if any(map(token.get, flags)) and "mask" not in text.lower()]
    if odd and kind_of(vocabulary.model) == "BPE":  # The others drop the spaces around every token.
        vocabulary.differ(
            f"llama.cpp would neither strip spaces beside {some(odd)} nor match them as whole words."
        )
    return {"general.name": names.STRIPPING_NAME} if is_like_phi3 else {}


def _templates(tokens: Tokens) -> dict[str, Any]:
    stated = tokens.chat_template or tokens.content("chat_template.json").get("chat_template")
    named = {"default": stated} if isinstance(stated, str) else dict(mapping(stated))
    named |= {str(each.get("name")): each.get("template") for each in map(mapping, listed(stated))}
    named |= {
        name.removeprefix(MORE_TEMPLATES).removesuffix(".jinja"): file.read()
        .tobytes()
        .decode(errors="replace")
        for name, file in tokens.files.items()
        if name.startswith(MORE_TEMPLATES)
    }
    named = {name: text for name, text in named.items() if isinstance(text, str)}
    keys = {names.TEMPLATE + ("" if name == "default" else f".{name}"): text for name, text in named.items()}
    others = [name for name in named if name != "default"]
    return keys | ({f"{names.TEMPLATE}s": others} if others else {})
