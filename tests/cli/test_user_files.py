"""Configs and texts as people really save them."""

import pickle
import tracemalloc
from pathlib import Path

import pytest
import torch
import yaml

from lightning_coll import ConfigError
from lightning_coll.examples import text_files
from lightning_coll.examples.text import TextData
from tests.cli.commands import alone, succeeded

FRENCH = "Le cœur a ses raisons : on déjeune très tôt, près de l'église, où l'été s'achève déjà.\n"
RUSSIAN = "Счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n"
FORMS = [("utf-8-sig", "\n"), ("utf-8", "\r\n")]


def whole(data):
    windows = [data.train_set[i] for i in range(len(data.train_set))] + list(data.val_set)
    return bytes(torch.cat([window[:-1] for window in windows]).tolist())


@pytest.mark.parametrize(("encoding", "newline"), FORMS)
def test_config_is_read_in_any_form(encoding, newline):
    folder = Path("mes réglages", "recipe")
    folder.mkdir(parents=True)
    text = f'# @package _global_\ndefaults: [gpt, _self_]\nmodel:\n  prompt: "{FRENCH.strip()}"\n'
    (folder / "french.yaml").write_text(text, encoding, newline=newline)
    output = succeeded(alone("--config-dir", folder.parent, "recipe=french", "--cfg", "job"))
    assert yaml.safe_load(output[output.index("seed:") :])["model"]["prompt"] == FRENCH.strip()


@pytest.mark.parametrize(("file", "name"), [("job.YAML", "job"), ("job.yml", "job"), ("job.yml", "conf/job.yml")])
def test_config_may_have_any_yaml_suffix(file, name):
    Path("conf/model").mkdir(parents=True)
    Path("conf", file).write_text("defaults: [config, _self_]\nseed: 41\n")
    Path("conf/model/mine.Yml").write_text("_target_: mine.GPT\n")
    folder = ["-cd", "conf"] if name == "job" else []
    config = yaml.safe_load(succeeded(alone(*folder, "-cn", name, "model=mine", "--cfg", "job")))
    assert (config["seed"], config["model"]["_target_"]) == (41, "mine.GPT")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"job.yaml": "utf-16"}, "job.yaml is not UTF-8"),
        ({"job.yaml": "cp1252"}, "job.yaml is not UTF-8"),
        ({"job.yaml": "utf-8", "job.yml": "utf-8"}, "job.yml could be the config 'job'"),
    ],
)
def test_unclear_config_is_refused_by_name(files, said):
    Path("conf").mkdir()
    for name, encoding in files.items():
        Path("conf", name).write_text(f"# {FRENCH}seed: 1\n", encoding)
    outcome = alone("-cd", "conf", "-cn", "job", "--cfg", "job")
    assert outcome.code and said in outcome.output and "Traceback" not in outcome.output


def test_config_may_have_a_title_and_no_break_spaces():
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/mine.yaml").write_text("---\n# Mine\n# @package _global_\ntrainer:\n\xa0 max_steps:\xa07\n")
    assert yaml.safe_load(succeeded(alone("-cd", "conf", "recipe=mine", "--cfg", "job")))["trainer"]["max_steps"] == 7


def test_users_file_hides_ours_of_the_same_name():
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/gpt.yaml").write_text("_target_: mine.GPT\n")
    assert "_target_: mine.GPT" in succeeded(alone("-cp", "conf", "--cfg", "job"))


@pytest.mark.parametrize(
    ("line", "encoding", "newline"),
    [
        *((FRENCH, *form) for form in FORMS),
        (FRENCH, "utf-8", "\r"),
        (FRENCH, "utf-16", "\r\n"),
        (RUSSIAN, "cp1251", "\n"),
        (RUSSIAN, "utf-32", "\n"),
    ],
)
def test_text_gives_the_same_bytes_in_any_form(line, encoding, newline):
    Path("mon texte é.txt").write_text(line * 20, encoding, newline=newline)
    option = None if encoding.startswith("utf-8") else encoding
    assert whole(TextData("mon texte é.txt", context=1, encoding=option)) == (line * 20).encode()[:-1]


def test_utf8_is_left_as_it_is():
    path = Path("symbols.txt").absolute()
    path.write_text("§¶±°\x1b[0m©®µ¼¿" * 50)
    assert text_files.as_utf8(path) == path


def test_changed_file_is_converted_again():
    for line in (FRENCH, RUSSIAN):
        Path("a.txt").write_text(line * 3, "utf-16")
        assert text_files.as_utf8(Path("a.txt"), "utf-16").read_text() == line * 3


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        (b"", {}, "is empty"),
        (b"\xef\xbb\xbf \r\n", {}, "is empty"),
        (b"Too short.", {}, "has 10 bytes, and context=64 needs 129"),
        (bytes(range(256)) * 20, {}, "cannot be read as utf-8.*data.encoding"),
        (FRENCH.encode("cp1252") * 9, {}, "cannot be read as utf-8.*data.encoding"),
        ("text".encode("utf-16-le") * 99, {}, "cannot be read as utf-8.*data.encoding"),
        (b"text" * 99, {"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_useless_text_is_refused(content, options, said):
    Path("a.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=f"a.txt.*{said}"):
        TextData("a.txt", **options)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_large_corpus_is_not_copied_into_memory(newline, monkeypatch):
    monkeypatch.setattr(text_files, "BLOCK", 1 << 14)
    Path("large.txt").write_text(FRENCH * 100_000, newline=newline)
    TextData()  # whatever is loaded on first use
    tracemalloc.start()
    try:
        data = TextData("large.txt")
        sent_to_a_worker = pickle.dumps(data.train_set)
        last = data.val_set[len(data.val_set) - 1]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert bytes(last.tolist()) in (FRENCH * 2).encode()
    assert peak < Path("large.txt").stat().st_size / 4 and len(sent_to_a_worker) < 2000
