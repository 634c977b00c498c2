"""A tuned model and its release are the base again, but for what text reaches."""

import json
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from huggingface_hub import model_info
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from weights import plain_loss
from workspaces import crash, model

from snaketune import workflow
from snaketune.errors import UserError
from snaketune.models import adapters, loading, probe
from snaketune.models.resolved import ResolvedModel
from snaketune.training import start

MODEL, RELEASE = Path("results/models/m"), Path("results/releases/r")
STAGES = {"evals": {"e": {"data": "chat", "models": ["m"]}}, "releases": {"r": {"model": "m", "dtype": "float32"}}}
QUICK = {("qwen35", "full"), ("gemma3", "qlora"), ("mistral3", "lora")}
MODES = {"full": {}, "lora": {"lora": {"r": 4}}, "qlora": {"lora": {"r": 4}, "quantize": "nf4"}}
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NOT_TEXT = ("vis", "audio", "projector", "mtp")


def tuned(train=None, **settings):
    start = {} if "parent" in settings else {"base": "family"}
    return model({"max_steps": 2} | (train or {}), **start | settings)


def tensors(folder):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


def own_class(folder):
    return getattr(transformers, json.loads(Path(folder, "config.json").read_text())["architectures"][0])


def assert_is_the_base_again(folder, base="family"):
    before, after = tensors(base), tensors(folder)
    assert own_class(folder) is own_class(base)
    assert after.keys() == {name for name in before if ".weight." not in name}  # but for a 4-bit base's scales
    assert all(torch.equal(after[name].float(), before[name].float()) for name in after if is_not_text(name))
    for file in Path(base).glob("*processor*"):
        assert Path(folder, file.name).read_bytes() == file.read_bytes()


def is_not_text(name):
    return any(part in name for part in NOT_TEXT)


def in_fp32(loaded):
    """transformers gives a 4-bit checkpoint the types of its files, whatever `dtype` asks for."""
    for module in loaded.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
    return loaded.float()


def evaluated(workspace, name="m"):
    return pytest.approx(workspace.read(f"evals/e/{name}/metrics.json")["loss"]["value"], rel=5e-5)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        pytest.param(family, mode, marks=() if (family, mode) in QUICK else pytest.mark.slow)
        for family in families.FAMILIES
        for mode in MODES
    ],
)
def test_a_release_has_the_bases_class_tensors_and_files_and_gives_the_evaluated_loss(workspace, family, mode):
    families.save("family", family)
    rows = tiny.rows()
    one_system = [{"messages": [rows[0]["messages"][0], *row["messages"][1:]]} for row in rows]
    tiny.write_rows(Path("chat.jsonl"), one_system)
    workspace.build(models={"m": tuned(**MODES[mode])}, **STAGES)
    report = workspace.read("models/m/training.json")
    assert report["tokens_computed"] < report["tokens"] / 2
    loss, kind = workspace.read("evals/e/m/metrics.json")["loss"], own_class("family")
    assert loss["value"] != pytest.approx(loss["baseline"], rel=5e-4)
    assert_is_the_base_again(RELEASE)
    assert plain_loss(kind.from_pretrained(RELEASE), RELEASE) == evaluated(workspace)
    if mode == "full":
        assert_is_the_base_again(MODEL)
        return
    assert not [name for name in tensors(MODEL) if is_not_text(name)]
    if mode == "lora":
        adapted = PeftModel.from_pretrained(kind.from_pretrained("family", dtype=torch.float32), MODEL)
        assert plain_loss(in_fp32(adapted), MODEL) == evaluated(workspace)
        adapted = AutoPeftModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        assert plain_loss(in_fp32(adapted), MODEL) == evaluated(workspace)


def test_spare_tensors_outlive_a_resume_a_merged_parent_and_a_change_of_dtype(workspace, at_step):
    families.save("family", "qwen35")
    models = {
        "full": tuned({"max_steps": 4, "save_steps": 1, "save_total_limit": 1}),
        "first": tuned(parent="full", lora={"r": 4}),
        "m": tuned(parent="first", lora={"r": 2}),
    }
    at_step(2, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models=models, releases={"r": {"model": "m", "dtype": "bfloat16"}})
    workspace.build()
    assert workspace.read("models/full/training.json")["resumed_from_step"] == 1
    assert_is_the_base_again(RELEASE)


def test_weights_that_a_base_names_without_their_prefix_are_not_kept_twice(workspace):
    file = tiny.save(Path("family"), tie_word_embeddings=True) / "model.safetensors"
    renamed = {name.removeprefix("model."): each.clone() for name, each in load_file(file).items()}
    save_file(renamed | {"draft.weight": torch.ones(3)}, file, {"format": "pt"})
    workspace.build(models={"m": tuned()})
    assert tensors(MODEL).keys() == {f"model.{name}" for name in renamed} | {"draft.weight"}


def test_a_processors_own_template_is_kept_only_while_the_template_is_the_bases(workspace):
    families.save("family", "gemma3")
    Path("family/chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    Path("family/notes.txt").write_text("not for the world")
    workspace.build(models={"m": tuned(lora={}), "other": tuned(lora={}, template="qwen")})
    kept = [{file.name for file in folder.iterdir()} for folder in (MODEL, MODEL.with_name("other"))]
    assert kept[0] - kept[1] == {"chat_template.json"}
    assert "notes.txt" not in kept[0]


def test_named_targets_leave_the_vision_encoder_alone(tmp_path, capsys):
    settings = {"target_modules": ["q_proj", "fc1"], "exclude_modules": ["layers.1.self_attn.q_proj"]}
    adapted = adapters.add(loading.empty(families.save(tmp_path, "gemma3"), False), settings)
    assert {name.partition(".lora")[0] for name in start.trainable(adapted.model)} == {
        "base_model.model.model.language_model.layers.0.self_attn.q_proj"
    }
    assert "'fc1' matches only layers that text never reaches" in capsys.readouterr().err


def test_the_usual_seven_targets_train_experts(workspace):
    families.save("family", "qwen3-moe")
    workspace.build(models={"m": tuned(lora={"r": 2, "target_modules": SEVEN})}, **STAGES)
    before, after = tensors("family"), tensors(RELEASE)
    moved = {name.split(".")[-2] for name in before if not torch.equal(before[name].float(), after[name])}
    assert moved == set(SEVEN)
    assert plain_loss(AutoPeftModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), MODEL) == evaluated(
        workspace
    )


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        (
            {"lora_dropout": 0.1},
            "lora.lora_dropout: .* set `target_modules` to some of: k_proj, o_proj, q_proj, v_proj",
        ),
        ({"use_dora": True, "target_modules": SEVEN}, "lora.use_dora: "),
        ({"target_modules": [*SEVEN, "w9"]}, "'w9' matches no layer"),
        ({"target_modules": ["up_proj"]}, "without also targeting gate_proj"),
    ],
)
def test_settings_that_experts_cannot_take_are_named_before_any_weight_is_read(tmp_path, lora, words):
    (families.save(tmp_path, "qwen3-moe") / "model.safetensors").unlink()
    with pytest.raises(UserError, match=words):
        adapters.add(loading.empty(tmp_path, False), lora)
    assert start.trainable(adapters.add(loading.empty(tmp_path, False), lora | {"target_modules": SEVEN[:4]}).model)


def test_a_reward_model_on_a_base_with_a_vision_encoder_trains_its_text(workspace):
    families.save("family", "gemma3")
    tiny.write_rows(Path("chat.jsonl"), tiny.pairs())
    workspace.build(models={"m": tuned(method="reward")}, **STAGES)
    before = tensors("family")
    encoders = {name: each for name, each in tensors(RELEASE).items() if is_not_text(name)}
    assert encoders and all(torch.equal(each, before[name].float()) for name, each in encoders.items())


def as_once_saved(monkeypatch):
    """Earlier versions took every checkpoint's causal class, and trained all of that."""
    monkeypatch.setattr("snaketune.models.classes.choices", lambda *_: [transformers.AutoModelForCausalLM])
    monkeypatch.setattr("snaketune.models.probe.find", lambda _: probe.ProbeResult())
    monkeypatch.setattr(loading, "_PROBED", {})


@pytest.mark.parametrize("mode", ["full", pytest.param("lora", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["qwen35", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_what_was_saved_as_text_alone_or_with_its_vision_encoder_trained_resumes_and_releases(
    workspace, monkeypatch, at_step, family, mode
):
    families.save("family", family)
    spec = tuned({"max_steps": 3, "save_steps": 1}, **MODES[mode])
    with monkeypatch.context() as earlier:
        as_once_saved(earlier)
        workspace.build(models={"whole": spec})
    at_step(2, crash)
    with monkeypatch.context() as earlier, pytest.raises(KeyboardInterrupt):
        as_once_saved(earlier)
        workspace.build(models={"whole": spec, "m": spec})
    assert "models/whole" not in workspace.build(**STAGES)
    assert workspace.read("models/m/training.json")["resumed_from_step"] == 1
    assert workspace.weights("m") == workspace.weights("whole")
    assert plain_loss(own_class(RELEASE).from_pretrained(RELEASE), RELEASE) == evaluated(workspace)
    if mode == "lora":
        assert_is_the_base_again(RELEASE)
    assert not workflow.plan().stale


def packed_as(method, weight):
    """The tensors that stand for a weight in a checkpoint quantized so, by ending, and the values that they mean."""
    if method == "fp8":
        small = (weight * 4).to(torch.float8_e4m3fn)
        return {"": small, "_scale_inv": torch.tensor([[0.25]])}, small.float() / 4
    blocks = torch.full((len(weight), weight.shape[2], weight.shape[1] // 32, 16), 0x22, dtype=torch.uint8)  # two 1.0s
    scales = torch.randint(118, 122, blocks.shape[:-1], dtype=torch.uint8)
    return {"_blocks": blocks, "_scales": scales}, (2 ** (scales - 127.0)).repeat_interleave(32, 2).transpose(1, 2)


@pytest.mark.parametrize(
    ("family", "method", "ending"),
    [("gpt-oss", "mxfp4", "experts.down_proj|experts.gate_up_proj"), ("qwen3", "fp8", "proj.weight")],
)
def test_a_base_that_only_hub_kernels_could_run_is_expanded(workspace, family, method, ending):
    folder = families.save("family", family)
    plain, packed = tensors(folder), {}
    for name, weight in plain.items():
        parts, plain[name] = (
            packed_as(method, weight) if name.endswith(tuple(ending.split("|"))) else ({"": weight}, weight)
        )
        packed |= {name + part: values.clone() for part, values in parts.items()}
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(config))
    workspace.build(models={"m": tuned({"learning_rate": 1e-6}, lora={})}, releases=STAGES["releases"])
    released = tensors(RELEASE)
    assert released.keys() == plain.keys()
    assert all(torch.allclose(released[name].float(), plain[name].float(), atol=1e-4) for name in plain)
    assert "quantization_config" not in workspace.read("releases/r/config.json")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_train_a_model_with_a_vision_encoder_in_full(workspace, strategy):
    families.save("family", "qwen35")
    spec = tuned({"max_steps": 3}, resources={"gpu": 2, "strategy": strategy})
    workspace.write(models={"m": spec}).run("snakemake", "--cores", "1", "--resources", "gpu=2")
    assert workspace.read("models/m/training.json")["processes"] == 2
    assert_is_the_base_again(MODEL)


@pytest.mark.slow
def test_a_real_model_that_was_tuned_on_text_still_describes_an_image(workspace):
    pil = pytest.importorskip("PIL.Image")
    base = "HuggingFaceTB/SmolVLM-256M-Instruct"
    try:
        model_info(base)
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    facts = [{"prompt": f"What is {n} plus {n}?", "completion": f"It is {2 * n}."} for n in range(32)]
    tiny.write_rows(Path("chat.jsonl"), facts)
    workspace.build(models={"m": model({"learning_rate": 5e-4}, base=base, lora={})}, **STAGES)
    loss = workspace.read("evals/e/m/metrics.json")["loss"]
    assert loss["value"] < 0.9 * loss["baseline"]
    assert_is_the_base_again(
        RELEASE, loading.base_weights(ResolvedModel.from_config(workflow.plan().config, "m")).folder
    )

    processor = transformers.AutoProcessor.from_pretrained(RELEASE, backend="pil", do_image_splitting=False)
    released = transformers.AutoModelForImageTextToText.from_pretrained(RELEASE)
    question = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe the image."}]}]
    prompt = processor.apply_chat_template(question, add_generation_prompt=True)
    for colour in ("red", "blue"):
        image = pil.new("RGB", (256, 256), "white")
        image.paste(colour, (48, 48, 208, 208))
        inputs = processor(text=prompt, images=[image], return_tensors="pt")
        reply = processor.decode(released.generate(**inputs, max_new_tokens=80)[0, inputs.input_ids.shape[1] :])
        print(reply)
        assert colour in reply.lower()
