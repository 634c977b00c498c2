"""llama.cpp's converter, quantizer and server, and the Modelfile."""

import os
import shutil
import subprocess
from pathlib import Path

import llama
import psutil
import pytest
import tiny
import torch
from llama import llama_cpp  # noqa: F401
from test_templates import CASES, TOOLS, encoder_for
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import model, wait_for

from snaketune.errors import UserError
from snaketune.gguf import files, install, jinja, modelfile, server, tools

RELEASE = Path("results/releases/r")
TURNS = [("system", "Be brief."), ("user", "Is it 1234, Ünï 🙂?"), ("assistant", "Yes.\n\nIt is."), ("user", " Sure?")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]


def test_what_is_missing_is_named_with_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setenv(tools.VARIABLE, str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="llama-quantize is neither in .* Run `snaketune install llama.cpp`"):
        tools.require()
    with pytest.raises(UserError, match="converter is not in .* Run `snaketune install llama.cpp`"):
        tools.converter()
    with pytest.raises(UserError, match="none of micromamba, mamba, conda is installed"):
        install.everything()


def test_a_modelfile_has_the_templates_turns_and_no_default_of_ollamas():
    text = modelfile.text("m.gguf", encoder_for("llama3").tokenizer, {"do_sample": True, "temperature": 0.6})
    assert '{{ if $last }}{{ "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\\n\\n" }}' in text
    assert "<|begin_of_text|>" not in text  # the file adds it
    wanted = {
        "FROM ./m.gguf",
        "PARAMETER temperature 0.6",
        "PARAMETER repeat_penalty 1.0",
        'PARAMETER stop "<|eot_id|>"',
    }
    assert wanted <= set(text.splitlines())
    counting = tiny.tokenizer(tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"))
    assert "TEMPLATE" not in modelfile.text("m.gguf", counting, {})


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
        tools.require_architecture(folder)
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
                    server.Server(running.url, "other").greedy(prompt, 1)
        assert not [each for each in psutil.Process().children() if each.name() == "llama-server"]
    print(gaps)
    assert gaps["F32"] < 2e-3 < gaps["Q8_0"] < gaps["Q4_0"]


@pytest.mark.slow
def test_ollama_builds_the_prompt_that_training_did(converted, tmp_path):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH; conda-forge has it")
    files.quantize(Path("whole.gguf"), Path("r.gguf"), "Q8_0", converted)
    Path("Modelfile").write_text(modelfile.text("r.gguf", converted, {}))
    port = llama.free_port()
    variables = os.environ | {"HOME": str(tmp_path), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=variables) as ollama:
        try:
            wait_for(lambda: llama.answer(port, "/api/version"))
            subprocess.run(["ollama", "create", "r"], env=variables, check=True)
            for messages in (MESSAGES, MESSAGES[1:], MESSAGES[1:2]):
                asked = {"model": "r", "messages": messages, "stream": False, "options": {"num_predict": 2}}
                shown = llama.answer(port, "/api/chat", asked | {"_debug_render_only": True})["_debug_info"]
                text = converted.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
                assert shown["rendered_template"] == text
                assert llama.answer(port, "/api/chat", asked)["prompt_eval_count"] == len(converted(text).input_ids)
        finally:
            ollama.terminate()
