import os
import sys
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load
from workspaces import model

from snaketune.build.graph import Stage
from snaketune.config.resources import GpuResources
from snaketune.workflow import gpus

GRPO_IN_4_BITS = {"method": "grpo", "rewards": ["word_count"], "lora": {}, "quantize": "nf4"}


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        pytest.param("ddp", {}, marks=pytest.mark.slow),  # the quick suite has two nodes
        pytest.param("fsdp", {}, marks=pytest.mark.slow),
        pytest.param("ddp", {"lora": {}, "quantize": "nf4"}, marks=pytest.mark.slow),
        pytest.param("fsdp", {"lora": {}}, marks=pytest.mark.slow),
        pytest.param("ddp", {"method": "grpo", "rewards": ["word_count"], "lora": {}}, marks=pytest.mark.slow),
        pytest.param("fsdp", {"lora": {}, "quantize": "nf4"}, marks=pytest.mark.slow),
        pytest.param("fsdp", {"method": "grpo", "rewards": ["word_count"]}, marks=pytest.mark.slow),
        pytest.param("fsdp", GRPO_IN_4_BITS, marks=pytest.mark.slow),
        pytest.param("ddp", {"method": "dpo"}, marks=pytest.mark.slow),
        pytest.param("fsdp", {"method": "dpo", "lora": {}}, marks=pytest.mark.slow),
        pytest.param("ddp", {"method": "kto", "lora": {}}, marks=pytest.mark.slow),
        pytest.param("fsdp", {"method": "reward"}, marks=pytest.mark.slow),
    ],
)
def test_two_processes_give_one_processs_weights(workspace, strategy, settings):
    # An epoch's last step holds one row, which leaves a rank idle.
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    tiny.write_rows(workspace.folder / "chat.jsonl", (tiny.pairs if "method" in settings else tiny.rows)(25))
    train = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.001}
    if "method" in settings:  # these losses leave some gradients at rounding error, which Adam would magnify
        train |= {"optim": "sgd", "learning_rate": 0.05}
    if "rewards" in settings:
        train |= {"num_generations": 4, "max_completion_length": 8, "beta": 0.1}
    workspace.build(models={"one": model(train, **settings)})
    workspace.write(models={"two": model(train, resources={"gpu": 2, "strategy": strategy}, **settings)})
    assert "training on" in workspace.run("snakemake", "-R", "train_two", "--cores", "1", "--resources", "gpu=2")
    training = workspace.read("models/two/training.json")
    assert (training["processes"], training["shared_prefixes"]) == (2, True)
    assert training["loss"] == pytest.approx(workspace.read("models/one/training.json")["loss"], rel=1e-4, abs=1e-6)
    one, two = load(workspace.weights("one")), load(workspace.weights("two"))
    assert one.keys() == two.keys()
    assert max((one[name] - two[name]).abs().max() for name in one) < 1e-4

    # Its checkpoint resumes on another number of processes.
    (kept,) = workspace.folder.glob(".snaketune/checkpoints/two/*/checkpoint-3")
    work = workspace.folder / ".snaketune/work/models/three" / kept.parent.name
    work.mkdir(parents=True)
    kept.rename(work / kept.name)
    workspace.build(models={"three": model(train, **settings)})
    assert workspace.read("models/three/training.json")["resumed_from_step"] == 3
    assert max((one[name] - value).abs().max() for name, value in load(workspace.weights("three")).items()) < 1e-4


SHARDED = """
import sys
from pathlib import Path
import torch
from snaketune.models import hardware, loading
from snaketune.training import fsdp

rank, cpu = int(sys.argv[1]), torch.device("cpu")
torch.distributed.init_process_group("gloo", f"file://{Path('meeting').resolve()}", rank=rank, world_size=2)
place = hardware.Hardware(fsdp.place_of_loading(), torch.float32, "", 0)
model = loading.load(loading.Weights(Path("base")), place, torch.float32).model
held = sum(each.nbytes for each in model.parameters() if not each.is_meta)
fsdp.shard(model, cpu, torch.bfloat16, 2)
layer, sent = model.model.layers[0].mlp.up_proj, []
layer.register_forward_hook(lambda *_: sent.append(layer.weight.dtype))
with torch.autocast("cpu"):
    model(torch.arange(8)[None]).logits.sum().backward()
print("holds weights:", bool(held), "sent:", *sent, "sums:", layer.weight.grad.dtype)
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_fsdp_holds_one_copy_on_the_host_and_sends_bf16(workspace):
    Path("ranks.py").write_text(SHARDED)
    ranks = [workspace.start(sys.executable, "ranks.py", rank) for rank in "01"]
    for process, holds in zip(ranks, (True, False), strict=True):
        assert f"holds weights: {holds} sent: torch.bfloat16 sums: torch.float32" in process.communicate(timeout=300)[0]


RESUMING = """
import sys
from itertools import accumulate
from pathlib import Path
import torch
from snaketune.models import hardware, loading
from snaketune.training import fsdp, shards

rank, cpu = int(sys.argv[1]), torch.device("cpu")
torch.distributed.init_process_group("gloo", f"file://{Path('meeting').resolve()}", rank=rank, world_size=2)
place = hardware.Hardware(fsdp.place_of_loading(), torch.float32, "", 0)
model = loading.load(loading.Weights(Path("deep")), place, torch.float32).model
fsdp.shard(model, cpu, torch.float32, 2)
model(torch.arange(8)[None]).logits.sum().backward()
(first := torch.optim.AdamW(model.parameters())).step()
saved = {"sharded": shards.save(Path("sharded"), first, {}), "whole": fsdp.whole(first.state_dict())}
for form, state in saved.items():
    if not rank:
        torch.save(state, f"{form}.pt")
    torch.distributed.barrier()
    second = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile(profile_memory=True) as profile:
        shards.load_optimizer(Path(form), second, Path(f"{form}.pt"))
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    peak -= Path(f"{form}.pt").stat().st_size  # which is mapped, on the host
    share, layer = (sum(8 * each.numel() for each in part.parameters()) for part in (model, model.model.layers[0]))
    assert share / 2 <= peak <= share / 2 + layer, (form, peak, share, layer)
    for each in model.parameters():
        assert torch.equal(*(one.state[each]["exp_avg"].to_local() for one in (first, second)))
    print(f"{form}: {peak / share:.3f} of the state")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_rank_that_resumes_holds_its_share_and_at_most_a_layer_more(workspace):
    tiny.save(Path("deep"), num_hidden_layers=8)
    Path("ranks.py").write_text(RESUMING)
    for process in [workspace.start(sys.executable, "ranks.py", rank) for rank in "01"]:
        print(said := process.communicate(timeout=300)[0])
        assert (process.returncode, said.count("of the state")) == (0, 2)


def test_jobs_side_by_side_get_different_gpus(workspace, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    seen, held = [], []
    for wanted in (1, 2, 0):
        monkeypatch.setenv(gpus.VISIBLE, "4,5,6")
        held += gpus.take(Stage("models", "m", resources=GpuResources(gpu=wanted)))
        seen.append(os.environ[gpus.VISIBLE])
    assert seen == ["4", "5,6", ""]
