"""Keeps the ids that Meta's and Mistral's own tokenizers give some texts, and those of their special tokens."""

import json
import sys
from pathlib import Path

from llama_models.llama3.tokenizer import Tokenizer
from mistral_common.tokens.tokenizers.sentencepiece import SentencePieceTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

for job in json.loads(sys.argv[1]):
    file = Path(job["file"])
    if job["kind"] == "llama3":
        tokenizer = Tokenizer(file)
        specials, stops = tokenizer.special_tokens, tokenizer.stop_tokens
    else:
        tokenizer = Tekkenizer.from_file(file) if job["kind"] == "tekken" else SentencePieceTokenizer(file)
        specials, stops = {tokenizer.id_to_piece(n): n for n in range(30)}, [tokenizer.eos_id]
    ids = [tokenizer.encode(text, bos=True, eos=False) for text in job["texts"]]
    Path(job["out"]).write_text(json.dumps({"ids": ids, "specials": specials, "stops": stops}))
