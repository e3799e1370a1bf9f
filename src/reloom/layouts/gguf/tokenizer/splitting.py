"""How byte-level BPE splits a text into words. llama.cpp has each way compiled in, and a file gives only its name."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from reloom.model.token_matching import BYTE_OF_LETTER
from reloom.model.tokens import listed, mapping


class Splitting(NamedTuple):
    names: str  # The first is written.
    patterns: Sequence[str]  # Each splits what those before it left.
    ignores_merges: bool = False  # A word that is a token is taken whole.


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_SHORTENED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORD, _SIGNS = rf"{_SHORTENED}|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_PATH_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_LLAMA3 = f"{_WORD}|{_DIGITS}|{_SIGNS}|{_SPACES}"
_QWEN3_5 = rf"{_SHORTENED}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_O200K = "|".join([*(f"{word}{_SHORTENED}?" for word in _BY_CASE), _DIGITS, _PATH_SIGNS, _SPACES])
_DEEPSEEK_V3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_CASED_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-"
    "\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d"
    "\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb"
    "\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4"
    "\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-"
    "\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-"
    "\U0001e943"
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_WIDE_SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"

SPLITTINGS = [
    Splitting("gpt-2 phi-2 mpt olmo jais gigachat exaone4 trillion granite-docling", [_GPT2]),
    Splitting("smollm starcoder refact command-r codeshell exaone minerva-7b", [_DIGIT, _GPT2]),
    Splitting("llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral lfm2", [_LLAMA3], ignores_merges=True),
    Splitting("dbrx smaug-bpe glm4 chatglm-bpe", [_LLAMA3]),
    Splitting("qwen2 deepseek-r1-qwen stablelm2 megrez", [f"{_WORD}|{_DIGIT}|{_SIGNS}|{_SPACES}"]),
    Splitting("qwen35", [_QWEN3_5]),
    Splitting("gpt-4o llama4", [_O200K]),
    Splitting("tekken", ["|".join([*_BY_CASE, _DIGIT, _PATH_SIGNS, _SPACES])], ignores_merges=True),
    Splitting("deepseek-v3", [_DIGITS, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", _DEEPSEEK_V3]),
    Splitting("deepseek-llm", [r"[\r\n]", rf"\s?[{_CASED_LETTERS}]+", _WIDE_SIGNS, r"\s+$", _CJK, _NUMBER]),
    Splitting("deepseek-coder", [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT]),
]
_BYTES = str.maketrans(BYTE_OF_LETTER)
_RESPELT = {"\r": r"\r", "\n": r"\n", "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _SHORTENED}


def steps_of(component: object) -> list[dict[str, Any]]:
    """Gives the steps of a normalizer, pre-tokenizer or post-processor of tokenizer.json, in order."""
    if (own := mapping(component)).get("type") != "Sequence":
        return [own] if own else []
    inner = own.get("normalizers") or own.get("pretokenizers") or own.get("processors")
    return [step for each in listed(inner) for step in steps_of(each)]


def splittings_of(pre_tokenizer: object, words: Iterable[str]) -> list[Splitting]:
    """Gives those of llama.cpp that split as this does."""
    patterns, steps = [], steps_of(pre_tokenizer)
    for step in steps:
        match step:
            case {"type": "ByteLevel"} if step is steps[-1] and not step.get("add_prefix_space"):
                patterns += [_GPT2] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "Split", "pattern": {"Regex": str(pattern)}} if _keeps_all(step):
                for spelling, usual in _RESPELT.items():
                    pattern = pattern.replace(spelling, usual)
                patterns.append(pattern)
            case _:
                return []
    found = [each for each in SPLITTINGS if each.patterns == patterns]
    # DeepSeek's tokenizer takes digits singly and llama.cpp's together, which is the same if no token joins two.
    if not found and patterns[-1:] == [_DIGIT] and not any(map(_joins_digits, words)):
        return [each for each in SPLITTINGS if each.patterns == [*patterns[:-1], _NUMBER]]
    return found


def _joins_digits(word: str) -> bool:
    text = word.translate(_BYTES).encode("latin-1", "replace").decode(errors="replace")
    return sum(map(str.isnumeric, text)) > 1 and not text.isalpha()  # Chinese numerals are letters.


def _keeps_all(split: dict[str, Any]) -> bool:
    """Each single pattern of the table matches every character, so removing the rest removes nothing."""
    return (split.get("behavior"), bool(split.get("invert"))) in (("Isolated", False), ("Removed", True))


def pre_tokenizer_for(splitting: Splitting) -> dict[str, Any]:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    return {"type": "Sequence", "pretokenizers": [*splits, BYTE_LEVEL]}


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
