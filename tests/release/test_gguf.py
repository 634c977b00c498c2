"""llama.cpp's converter, quantizer and server."""

from pathlib import Path

import llama
import psutil
import pytest
import tiny
import torch
from llama import AWKWARD, llama_cpp, shipped_tokenizer, tiny_gguf  # noqa: F401
from templates import CASES, TOOLS, encoder_for
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import model

from snaketune.errors import UserError
from snaketune.inference.endpoint import openai_format
from snaketune.inference.llama_cpp import install, programs, server
from snaketune.release.gguf import files, jinja

RELEASE = Path("results/releases/r")
TURNS = [("system", "Be brief."), ("user", "Is it 1234, Ünï 🙂?"), ("assistant", "Yes.\n\nIt is."), ("user", " Sure?")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]


def test_what_is_missing_is_named_with_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setenv(programs.VARIABLE, str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="llama-quantize is neither in .* Run `snaketune install llama.cpp`"):
        programs.require()
    with pytest.raises(UserError, match="converter is not in .* Run `snaketune install llama.cpp`"):
        programs.converter()
    with pytest.raises(UserError, match="none of micromamba, mamba, conda is installed"):
        install.everything()


@pytest.mark.parametrize(
    "name", ["phi3", "gemma", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gemma4", "idefics3"))]
)
def test_our_preambles_render_the_same_without_what_llama_cpps_jinja_lacks(name):
    tokenizer = encoder_for(name, ("tools", "reasoning")).tokenizer
    respelt = jinja.respelt(tokenizer.chat_template)
    assert ("dict(" in tokenizer.chat_template, "dict(" in respelt) == (True, False)
    for case in ("tool calls", "reasoning", "reasoning before a call"):
        texts = (
            tokenizer.apply_chat_template(CASES[case], TOOLS, chat_template=each, tokenize=False)
            for each in (None, respelt)
        )
        assert len(set(texts)) == 1


@pytest.mark.slow
def test_what_llama_cpp_does_not_know_is_named(llama_cpp, tmp_path):  # noqa: F811
    folder = tiny.save(tmp_path / "tiny")
    with pytest.raises(UserError, match="does not know this model's tokenizer"):
        files.convert(folder, tmp_path / "m.gguf", "m")
    (folder / "config.json").write_text('{"architectures": ["XGLMForCausalLM"]}')
    with pytest.raises(UserError, match="does not know XGLMForCausalLM"):
        programs.require_architecture(folder)
    (tmp_path / "m.gguf").write_text("not one")
    with (
        pytest.raises(UserError, match="llama-server cannot load m.gguf: .*model"),
        server.running(tmp_path / "m.gguf", 64),
    ):
        pass


@pytest.fixture
def converted(workspace, llama_cpp):  # noqa: F811
    llama.save_base("smol", initializer_range=0.1)
    workspace.build(models={"m": model(base="smol", lora={}, new_tokens=["<SAY>"])}, releases={"r": {"model": "m"}})
    files.convert(RELEASE, Path("whole.gguf"), "r")
    return AutoTokenizer.from_pretrained(RELEASE)


@pytest.mark.slow
def test_files_read_our_tokens_and_score_as_the_release_does_but_for_their_rounding(converted):
    tokenizer, plain = converted, AutoModelForCausalLM.from_pretrained(RELEASE, dtype=torch.float32)
    asked = [*MESSAGES[:-1], {"role": "user", "content": "a<SAY> b"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    reply = tokenizer("Yes: 字🙂 <SAY>1<|im_start|><|im_end|>")["input_ids"]  # with parts of characters
    logits = plain(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    expected, gaps = logits.log_softmax(1)[range(len(reply)), reply], {}
    for kind in ("F32", "Q8_0", "Q4_0"):
        files.quantize(Path("whole.gguf"), file := Path(f"{kind}.gguf"), kind, tokenizer)
        assert bytes(Path.cwd()) not in file.read_bytes()
        with server.running(file, 256) as running:
            server.require_same_tokens(running, tokenizer, asked, None, prompt)
            gaps[kind] = (torch.tensor(running.log_probs(prompt, reply)) - expected).abs().mean().item()
            if kind == "F32":
                assert (
                    running.greedy(prompt, 6)
                    == plain.generate(torch.tensor([prompt]), max_new_tokens=6)[0, -6:].tolist()
                )
                with pytest.raises(UserError, match="other tokens than training did: from token 0"):
                    server.require_same_tokens(running, tokenizer, asked, None, prompt[1:])
                with pytest.raises(UserError, match="Invalid API Key"):
                    server.LlamaServer(running.url, "other").greedy(prompt, 1)
        assert not [each for each in psutil.Process().children() if each.name() == "llama-server"]
    print(gaps)
    assert gaps["F32"] < 2e-3 < gaps["Q8_0"] < gaps["Q4_0"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gemma3", "phi3"])
def test_llama_cpp_renders_a_releases_template_as_training_did(name, tiny_gguf, tmp_path, monkeypatch):  # noqa: F811
    """Left alone, it turns thinking on for the first, and gives the second today's date."""
    tokenizer = shipped_tokenizer(name, AWKWARD)
    tokenizer.bos_token, tokenizer.eos_token = "<|im_start|>", "<|im_end|>"  # the file's
    (template := tmp_path / "t.jinja").write_text(jinja.respelt(tokenizer.chat_template))
    monkeypatch.setattr(server, "PLAIN", (*server.PLAIN, "--chat-template-file", str(template)))
    parts = [{"type": "text", "text": text} for text in ("Où", "is ", "it?")]
    with server.running(tiny_gguf, 256) as running:
        for messages, schemas in (
            (CASES["several turns"][:-1], None),
            (CASES["a system message"][:-1], None),
            (CASES["tool calls"][:-1], TOOLS),
            ([{"role": "system", "content": ""}, {"role": "user", "content": parts}], None),
        ):
            ours = tokenizer.apply_chat_template(messages, schemas, add_generation_prompt=True, tokenize=False)
            request = openai_format.prompt({"prompt": messages, "tools": schemas})
            assert running.call("/apply-template", request)["prompt"] == ours
        settings = running.call("/props")["default_generation_settings"]["params"]
    assert (settings["temperature"], settings["repeat_penalty"], settings["top_k"]) == (0, 1, 0)
