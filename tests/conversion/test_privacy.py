"""Nothing private reaches an output."""

import json
import random
import re
from pathlib import Path

import pytest
import transformers

import reloom
from reloom.opening.companions import KNOWN
from tests.files import config_of, editing_json, run_main


def everything_in(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("seed", range(8))
def test_no_path_or_credential_in_a_config_is_written(seed, hf_folder, tmp_path):
    chance, source = random.Random(seed), hf_folder(["llama", "gemma3"][seed % 2])
    secrets = {
        "_name_or_path": "/home/hidden/runs/base",
        "data_dir": r"C:\hidden\data",
        "vocab_file": "/hidden/v/vocab.txt",
    }
    secrets |= {
        "origin": "https://me:hidden@host/model?sig=hidden",
        "token": "hidden",
        "aws_secret_access_key": "hidden",
    }
    (source / "tokenizer_config.json").write_text('{"eos_token": "/a/b/c", "chat_template": "/x/y/z"}')
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        with editing_json(source / name) as config:
            for place in (config, config.get("text_config", {})):
                place |= dict(chance.sample(sorted(secrets.items()), 4))
    to = chance.choice(["hf", "hf", "dcp", "megatron"])
    reloom.convert(source, tmp_path / "out", to, check=True)
    assert b"hidden/" not in (found := everything_in(tmp_path / "out")) and b'"hidden"' not in found
    assert not re.search(rb"hidden[@\\]|=hidden", found) and str(tmp_path).encode() not in found
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["eos_token"] == "/a/b/c"
    assert reloom.diff(source, tmp_path / "out").equal


def test_a_path_that_the_models_code_may_read_is_a_difference(hf_folder, tmp_path):
    with editing_json((source := hf_folder("llama")) / "config.json") as config:
        config |= {"auto_map": {"AutoModel": "ours.Ours"}, "tower": str(tmp_path)}
    with pytest.raises(reloom.ReloomError, match="--set tower=") as refusal:
        reloom.convert(source, tmp_path / "out")
    assert refusal.value.accept == ["local-path"]
    reloom.convert(source, tmp_path / "out", set={"tower": "we/tower"})
    assert config_of(tmp_path / "out")["tower"] == "we/tower"


LINKS = {
    "vocab.txt": ("home/notes", False),
    "LICENSE": ("home/LICENSE", False),
    "merges.txt": ("llama/secrets.env", False),
    "1_Pooling": ("home/.docker", False),
    "tokenizer.json": ("base/tokenizer.json", True),
    "chat_template.jinja": ("base/chat_template.jinja", True),
    "vocab.json": (f"cache/blobs/{'ab' * 20}", True),
}


@pytest.mark.parametrize("name", LINKS)
def test_a_link_is_followed_only_to_a_models_file(name, hf_folder, tmp_path):
    source, (target, is_followed) = hf_folder("llama"), LINKS[name]
    (source / "modules.json").write_text('[{"path": "1_Pooling"}]')
    for file in (
        tmp_path / "base/config.json",
        tmp_path / target / ("config.json" if name == "1_Pooling" else ""),
    ):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text('{"behind": "the link"}')
    (source / name).symlink_to(tmp_path / target)
    status, printed, said = run_main("convert", source, tmp_path / "out")
    if is_followed:
        assert name in printed.partition("Files carried:")[2] and b"the link" in everything_in(
            tmp_path / "out"
        )
    else:
        assert status == 2 and "may be private" in said and not (tmp_path / "out").exists()


def test_every_file_that_a_tokenizer_of_transformers_names_travels():
    code = "".join(
        file.read_text() for file in Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    )
    tables = "".join(re.findall(r"^VOCAB_FILES_NAMES\b.*?= \{(.*?)\}", code, re.MULTILINE | re.DOTALL))
    named = set(re.findall(r': "([\w.-]+)"', tables))
    assert len(named) > 20 and named - KNOWN == set()
