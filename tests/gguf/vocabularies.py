"""Small tokenizers that are trained here, and varied texts to try them on."""

import io
import json
import random
from pathlib import Path

import sentencepiece
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPACE = "\u2581"
ENDS = ["<|begin|>", "<|stop|>", "<|turn|>"]
TEMPLATE = "{% for m in messages %}<|begin|>{{ m.content }}<|turn|>{% endfor %}"
# These are as the models' own tokenizer.json files spell them.
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
QWEN2 = LLAMA3.replace("{1,3}", "")
_PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()
_ODD_WORDS = """I'm we'LL don't It's 7 42 2024 1234567 3.14 x1y22 HTTPServer camelCase snake_case a/b//c.py -> ... ?!
    (ok) #1 naïve Größe Élan привет Мир γειά 日本語 の テキスト 你好。世界 한국어 שלום مرحبا 😀 👍🏽 € ½ ²"""
_BITS = [*_ODD_WORDS.split(), "\n", "\n\n", "\r\n", "\t", "\t\t", " ", "   ", " \n ", "\u00a0"]


def texts(count=200, added=(), seed=0):
    generator, words = random.Random(seed), _PROSE.split()

    def piece():
        start = generator.randrange(len(words))
        prose = " ".join(words[start : start + generator.randint(1, 6)])
        return generator.choice([prose, prose, *generator.sample(_BITS, 3), *added[:1], *added[-1:]])

    return [
        "".join(piece() + generator.choice(["", " ", " "]) for _ in range(generator.randint(1, 9)))
        for _ in range(count)
    ]


def _corpus():
    return [*_PROSE.splitlines(), *texts(400, seed=1)]


def split_by(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def byte_level(pre_tokenizer, adds_start=False, ignore_merges=False):
    """It is trained without splitting, so that a wrong splitting shows."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = split_by(), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=alphabet, special_tokens=ENDS, show_progress=False
    )
    tokenizer.train_from_iterator(_corpus(), trainer)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_tokens(["<tool>", "\t\t"])
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{ENDS[0]} $A", special_tokens=[(ENDS[0], 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=ENDS[0], eos_token=ENDS[1], chat_template=TEMPLATE
    )


def sentence_piece(**options):
    """Gives the bytes of a model with Llama 2's options."""
    usual = {
        "model_type": "bpe",
        "byte_fallback": True,
        "split_digits": True,
        "normalization_rule_name": "identity",
    }
    usual |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "vocab_size": 900}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_corpus()),
        model_writer=(model := io.BytesIO()),
        minloglevel=2,
        **usual | options,
    )
    return model.getvalue()


def as_fine_tune(model, has_prefix=True):
    """Gives a SentencePiece model as the tokenizer.json that is all that a fine-tune has of it."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocabulary = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    merges = [
        (word[:cut], word[cut:])
        for word in vocabulary
        for cut in range(1, len(word))
        if word[:cut] in vocabulary and word[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend(SPACE)] * has_prefix + [normalizers.Replace(" ", SPACE)]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|user|>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def edit_json(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))
