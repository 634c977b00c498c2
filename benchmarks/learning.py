"""Whether each method moves held-out results the right way. Each check is an ordinary config, run by Snakemake."""

import argparse
import difflib
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

import images
import workloads

from snaketune.config.document import Document
from snaketune.data.rows import read_rows
from snaketune.installation import BUNDLED

Json = dict[str, Any]
RECIPES = BUNDLED / "config/recipes"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA = {"r": 16, "lora_alpha": 32}
ORGAN = "Which part of the body is this?"
THINGS = [f"a {thing}" for thing in ("river", "lamp", "horse", "window", "violin", "bridge", "clock", "forest", "boat")]
ASKED = ("What is {}?", "Describe {}.", "Tell me about {}.", "Why do people like {}?", "What is {} good for?")


def model(data: str, steps: int, rate: float, batch: int, train: Json | None = None, **others: Any) -> Json:
    settings = {"max_steps": steps, "learning_rate": rate, "warmup_steps": 0, "per_device_train_batch_size": batch}
    settings |= train or {}
    return ({} if "parent" in others else {"base": workloads.BASE}) | {"data": data, "train": settings} | others


def own_rows(rows: list[Json]) -> Json:
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"source": "rows.jsonl", "split": {"test": 0.3}}


def brevity(data: Path) -> Json:
    """GRPO continues an SFT adapter, with a user's reward for short replies."""
    reward = f"{Path(__file__).resolve().with_name('reward.py')}:brevity"
    sampling = {"num_generations": 8, "max_completion_length": 96}
    maths = workloads.datasets(data)["gsm8k"] | {"split": {"test": 0.1}}
    return {
        "datasets": {"maths": maths},
        "models": {
            "sft": model("maths", 8, 1e-3, 4, lora=LORA),
            "grpo": model("maths", 16, 1e-3, 8, sampling, parent="sft", method="grpo", rewards=[reward]),
        },
        "evals": {"e": {"data": "maths", "models": "grpo", "metrics": reward, "limit": 32, "max_new_tokens": 128}},
    }


def planted(data: Path) -> Json:
    """Replies of equal length that differ in the kind of one word. A size is preferred; the base prefers a colour."""
    draw, rows = random.Random(0), []
    for thing, asked in ((thing, asked) for thing in THINGS for asked in ASKED):
        for opening in ("I think of it as", "Most would call it"):
            words = draw.choice(["big", "small", "tall", "tiny"]), draw.choice(["red", "green", "blue", "yellow"])
            chosen, rejected = (f"{opening} {word}." for word in words)
            rows.append({"prompt": asked.format(thing), "chosen": chosen, "rejected": rejected, "thing": thing})
    return {
        "datasets": {"pairs": own_rows(rows) | {"split": {"test": 0.3, "group_by": "thing"}}},
        "models": {name: model("pairs", 16, 5e-4, 8, method=name, lora=LORA) for name in ("dpo", "kto", "reward")},
        "evals": {"e": {"data": "pairs", "metrics": ["preference_accuracy", "prefers_chosen"]}},
    }


def spider(data: Path) -> Json:
    """SFT of every weight, tested on databases that training has not seen."""
    return {
        "datasets": {"spider": workloads.datasets(data)["spider"]},
        "models": {"sql": model("spider", 24, 2e-4, 16)},
        "evals": {"e": {"data": "spider", "metrics": ["loss", "sql_execution"], "limit": 100}},
    }


def teaching(data: Path) -> Json:
    """Plain SFT on Spider, beside distillation on the same rows, and beside a round on its own right answers."""
    sampling = {"model": "sft", "prompts": "spider", "limit": 96, "samples": 4, "max_new_tokens": 64}
    kept = {"scores": "sql_execution", "min_score": 1, "keep": "best"}
    trained = {
        "sft": model("spider", 12, 2e-4, 16),
        "distill": model("spider", 12, 2e-4, 16, method="distill", teacher="teacher"),
        "round": model("own", 4, 2e-5, 8, parent="sft"),
    }
    spec = {"data": "spider", "models": list(trained), "metrics": ["loss", "sql_execution"], "limit": 100}
    return {
        "datasets": {"spider": workloads.datasets(data)["spider"], "own": {"generate": sampling | kept}},
        "models": trained | {"teacher": {"base": LARGER}},
        "evals": {"e": spec | {"max_new_tokens": 96}},
    }


def oasst(data: Path) -> Json:
    pairs = {"source": str(data / "oasst1/messages.jsonl"), "builder": "oasst_pairs", "split": {"test": 0.35}}
    short = {"max_length": 384}
    return {
        "datasets": {"pairs": pairs | {"skip_bad_rows": True}},
        "models": {
            name: model("pairs", 20, 3e-4, 4, short, method=name, lora=LORA, max_too_long=0.5)
            for name in ("dpo", "reward")
        },
        "evals": {"e": {"data": "pairs", "metrics": ["preference_accuracy", "prefers_chosen"]}},
    }


def calls(data: Path) -> Json:
    """On real tool conversations, beside a model of random weights, which the gate must withhold."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

    if not Path("random").exists():
        set_seed(0)
        shape = AutoConfig.from_pretrained(workloads.BASE, num_hidden_layers=2)
        AutoModelForCausalLM.from_config(shape).save_pretrained("random")
        AutoTokenizer.from_pretrained(workloads.BASE).save_pretrained("random")
    train = {"learning_rate": 2e-4, "num_train_epochs": 1, "per_device_train_batch_size": 4, "max_length": 1024}
    gate = {"eval": "e", "metric": "tool_call_match", "min": 0.5}
    return {
        "datasets": {"glaive": {"source": str(data / "glaive/conversations.json"), "split": {"test": 0.25}}},
        "models": {
            "tuned": {"base": workloads.BASE, "data": "glaive", "train": train | {"warmup_steps": 0, "bf16": False}},
            "random": model("glaive", 1, 1e-5, 1, {"max_length": 1024}) | {"base": "random"},
        },
        "evals": {"e": {"data": "glaive", "metrics": ["tool_name", "tool_call_match"], "max_new_tokens": 96}},
        "releases": {name: {"model": name, "require": gate} for name in ("tuned", "random")},
    }


def cascade(data: Path) -> Json:
    """On real agent runs, split by task. The costs are those of the recipe's sizes."""
    source = workloads.datasets(data)["agent"] | {"options": {"max_characters": 200, "last_messages": 2}}
    source["split"] = source["split"] | {"validation": 0.2, "drop_leaks": True}
    form = {"system": "Is the proposed action right?", "question": "{proposal}?", "accept": "Yes", "reject": "No"}
    warmup = {"warmup_steps": 0.05}
    roles = {
        "proposer": model("actions", 72, 2e-4, 8, warmup),
        "verifier": model("verdicts", 225, 1e-4, 16, warmup, parent="proposer"),  # so it first learns the actions
        "large": model("actions", 72, 2e-4, 8, warmup, base=LARGER),
    }
    costs = {"proposer": 1.7, "verifier": 4, "large": 8}
    return {
        "datasets": {
            "actions": source,
            "verdicts": source | {"builder": "verifier", "options": source["options"] | form},
        },
        "models": roles,
        "evals": {
            "actions": {
                "data": "actions",
                "metrics": "label_accuracy",
                "cascade": {role: role for role in roles} | {"costs": costs, "verify_below": 0.5},
            },
            "verdicts": {"data": "verdicts", "models": "verifier", "metrics": ["label_accuracy", "false_accepts"]},
        },
    }


def medication(data: Path) -> Json:
    """The small recipe, with more steps and more test episodes. `environment` is the plain mean of its rewards."""
    (document := Document()).read(RECIPES / "medication-grpo-small.yaml")
    config = document.values
    config["datasets"]["episodes"]["episodes"]["test"] = 160
    config["models"]["grpo"]["train"]["max_steps"] = 40
    config["evals"]["plans"] |= {"models": "grpo", "metrics": ["environment", *config["evals"]["plans"]["metrics"]]}
    return config | {"releases": {}}


def boxes(data: Path) -> Json:
    """A few steps of SFT show the form of a reply, and GRPO then plays whole episodes."""
    episodes = {"environment": f"{Path(__file__).resolve().with_name('boxes.py')}:Boxes", "episodes": 256}
    sampling = {"num_generations": 8, "max_completion_length": 8}
    metrics = ["environment.solved", "environment.progress"]
    return {
        "datasets": {"boxes": episodes},
        "models": {
            "sft": model("boxes", 3, 1e-4, 4),
            "grpo": model("boxes", 12, 5e-5, 32, sampling, parent="sft", method="grpo", rewards=metrics),
        },
        "evals": {"e": {"data": "boxes", "metrics": metrics, "max_new_tokens": 8}},
    }


def sql_agent(data: Path) -> Json:
    """The small recipe on Spider, with more of everything. The test questions' databases are not in training."""
    (document := Document()).read(RECIPES / "sql-agent-small.yaml")
    config, spider = document.values, workloads.datasets(data)["spider"]
    config["datasets"]["questions"] = {"environment": "sql_agent"} | {key: spider[key] for key in ("source", "options")}
    config["datasets"]["successes"]["generate"] |= {"limit": 64, "temperature": 0.5}
    config["models"]["warm"]["train"]["max_steps"] = 48
    config["models"]["agent"]["train"]["max_steps"] = 8
    config["evals"]["episodes"]["limit"] = 64
    return config | {"releases": {}}


def in_epochs(data: str, epochs: int, batch: int, **others: Any) -> Json:
    train = {"learning_rate": 5e-4, "num_train_epochs": epochs, "per_device_train_batch_size": batch}
    start = {} if "parent" in others else {"base": workloads.BASE}
    return (
        start
        | {"data": data, "tokens_per_pass": 1280, "train": train | {"warmup_steps": 0.05, "weight_decay": 0.1}}
        | others
    )


def banking77(data: Path) -> Json:
    """A classifier of 77 intents. It then teaches, and stands behind, one that has seen ten rows of each."""
    files = {split: str(data / f"banking77/{split}.csv") for split in ("train", "test")}
    read = {"columns": {"prompt": "text", "completion": "category"}, "output": "labels"}
    datasets = {"intents": {"source": files, "split": {"validation": 0.05}} | read}
    workloads.enter(Path.cwd(), {"datasets": datasets})
    pairs = {
        split: [
            [each["content"] for each in row["messages"]]
            for row in read_rows(Path(f"results/datasets/intents/{split}.jsonl"))
        ]
        for split in ("train", "validation")
    }
    draw, seen, few, rest = random.Random(0), Counter[str](), [], []
    for text, label in draw.sample(pairs["train"], len(pairs["train"])):
        seen[label] += 1
        (few if seen[label] <= 10 else rest).append((text, label))
    labels, verdicts = sorted(seen), []
    for text, label in rest[-480:]:  # a wrong proposal is one of the labels that are spelt most like the right one
        wrong = draw.choice(difflib.get_close_matches(label, labels, 9, 0)[1:])
        context = [{"role": "user", "content": text}]
        verdicts += [{"context": context, "proposal": each, "label": int(each == label)} for each in (label, wrong)]
    written = {
        "few": [{"prompt": text, "completion": label} for text, label in few],
        "validation": [{"prompt": text, "completion": label} for text, label in pairs["validation"]],
        "unlabelled": [{"prompt": text} for text, _ in rest[:2000]],
        "verdicts": verdicts,
    }
    for name, rows in written.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    whole = {"split": {"test": 0}}
    form = {"system": "Is the intent right?", "question": "{proposal}?", "accept": "Yes", "reject": "No"}
    datasets |= {
        "few": {"source": {"train": "few.jsonl", "validation": "validation.jsonl"}} | whole | {"output": "labels"},
        "unlabelled": {"source": {"train": "unlabelled.jsonl", "validation": "validation.jsonl"}}
        | whole
        | {"output": {"labels": labels}},
        "taught": {"generate": {"model": "tuned", "prompts": "unlabelled", "temperature": 0}},
        "verdicts": {"source": "verdicts.jsonl", "builder": "verifier", "options": form} | whole,
    }
    alone = {"proposer": "weak", "large": "tuned", "costs": {"proposer": 1.7, "large": 8}}
    cascade = alone | {"verifier": "verifier", "costs": alone["costs"] | {"verifier": 4}, "verify_below": 0.9}
    metrics = ["label_accuracy", "macro_f1", "calibration_error"]
    return {
        "datasets": datasets,
        "models": {
            "tuned": in_epochs("intents", 3, 32),
            "weak": in_epochs("few", 4, 32),
            "student": in_epochs("taught", 1, 32, parent="weak"),
            "verifier": model("verdicts", 60, 2e-4, 16, {"warmup_steps": 0.1}, parent="tuned"),
        },
        "evals": {
            "all": {"data": "intents", "models": "tuned", "metrics": metrics},
            "some": {"data": "intents", "models": "student", "metrics": metrics[:1], "limit": 1000, "cascade": cascade},
            "alone": {"data": "intents", "models": "weak", "metrics": metrics[:1], "limit": 1000, "cascade": alone},
            "chosen": {
                "data": "intents",
                "models": "weak",
                "metrics": metrics[:1],
                "split": "validation",
                "cascade": alone,
            },
        },
    }


def snips(data: Path) -> Json:
    """An extractor of intents and slots, by the dataset's own schema."""
    files = {split: str(data / f"snips/{split}.jsonl") for split in ("train", "validation", "test")}
    rows = {"source": files, "columns": {"prompt": "text", "completion": "target"}}
    train = {"learning_rate": 4e-4, "per_device_train_batch_size": 16, "warmup_steps": 0.05, "weight_decay": 0.1}
    train["max_steps"] = 400  # half an epoch
    return {
        "datasets": {"requests": rows | {"output": {"schema": str(data / "snips/schema.json")}}},
        "models": {"tuned": in_epochs("requests", 1, 16) | {"train": train}},
        "evals": {"e": {"data": "requests", "metrics": ["json_match", "field_f1"], "max_new_tokens": 128}},
    }


def vqa_rad(data: Path) -> Json:
    """One model names each image's organ, and one answers its questions. No held-out image is trained on."""
    by_image = images.vqa_rad(data)
    written = {
        "organs": [
            {"image": own[0]["image"], "question": ORGAN, "answer": own[0]["organ"]} for own in by_image.values()
        ],
        "closed": [
            {"image": row["image"], "question": row["question"], "answer": str(row["answer"]).strip().lower()}
            for own in by_image.values()
            for row in own
            if row["answer_type"].strip() == "CLOSED"
        ],
    }
    for name, rows in written.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    read = {"columns": images.COLUMNS, "split": {"test": 0.3, "validation": 0.1, "group_by": "image"}}
    seeing = {"base": images.BASE, "images": {"max_tokens": 64}, "lora": LORA}
    return {
        "datasets": {
            "organs": {"source": "organs.jsonl", "output": "labels"} | read,
            "closed": {"source": "closed.jsonl"} | read,
        },
        "models": {"organ": in_epochs("organs", 2, 8) | seeing, "answers": in_epochs("closed", 1, 16) | seeing},
        "evals": {
            "organs": {"data": "organs", "models": "organ", "metrics": "label_accuracy"},
            "closed": {"data": "closed", "models": "answers", "metrics": "exact_match", "max_new_tokens": 8},
        },
    }


SMALL = (spider, teaching, brevity, planted, oasst, calls, cascade, medication, boxes, sql_agent)
CHECKS = {check.__name__: check for check in (*SMALL, banking77, snips, vqa_rad)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds the public datasets")
    parser.add_argument("folder", type=lambda path: Path(path).resolve(), help="gets a workspace for each check")
    parser.add_argument("--check", nargs="+", default=list(CHECKS), choices=CHECKS)
    options = parser.parse_args()
    for name in options.check:
        workloads.enter(options.folder / name, {})
        workloads.run(CHECKS[name](options.data), must_pass=name != "calls")  # which withholds a release


if __name__ == "__main__":
    main()
