"""Every private name of TRL's trainers and of transformers' `Trainer` that snaketune depends on, and why.

`tests/upstream/test_trl_private.py` fails when one changes in the installed library, or the source uses another.
`vllm_weights.py` also wraps `VLLMGeneration._iter_named_params`, which `tests/upstream/test_vllm.py` runs.
"""

OVERRIDDEN = {
    "_send_telemetry": "Nothing leaves the machine that the config did not ask for.",
    "_prepare_dataset": "The tokens stage has prepared the rows.",
    "_move_model_to_device": "The model is loaded on its device, or goes there shard by shard.",
    "_wrap_model": "A sharded model must not be wrapped in DDP.",
    "_get_grad_norm": "The last moment before a step is applied, where a loss that is not finite stops it.",
    "_save_checkpoint": "A checkpoint is renamed into place whole, and suits any number of GPUs.",
    "_load_from_checkpoint": "The model is loaded from the checkpoint by the loader that refuses missing weights.",
    "_load_optimizer_and_scheduler": "The optimizer's whole state is split like the sharded parameters.",
    "_load_best_model": "The result is copied from the best checkpoint.",
    "_tokenize_prompts": "GRPO's prompts come from the tokens stage.",
    "_generate_single_turn": "GRPO's replies come from snaketune's generation. TRL's own is called for vLLM.",
    "_calculate_rewards": "Rewards get parsed replies, in processes of their own.",
}

USED = {
    "_save_rng_state": "Part of a checkpoint, in the form that the trainer resumes from.",
    "_save_scaler": "The same, for fp16's loss scale.",
    "_generate_and_score_completions": "Makes a GRPO step's masks, advantages and logs. Every rank calls it.",
    "_tokenizer": "That call decodes replies with it.",
    "_log_metric": "Takes what a reward gave to `log_metric`.",
    "_log_completion_extra": "Takes what a reward gave to `log_extra`.",
    "_metrics": "TRL's `log` reads it. DPO and KTO make it, and GRPO corrects its count of tokens.",
}

REPLACED = {
    "DPOTrainer.__init__": "It holds a reference, or hashes every weight.",
    "KTOTrainer.__init__": "The same.",
    "DPOTrainer._compute_loss": "It runs the model on a padded batch, and meets every other rank in each pass.",
    "KTOTrainer._compute_loss": "The same.",
    "GRPOTrainer._compute_loss": "The same.",
    "RewardTrainer.compute_loss": "The same.",
    "ORPOTrainer.concatenated_forward": "The same. It decides that ORPO's likelihood covers the prompt.",
    "ORPOTrainer.odds_ratio_loss": "A part of that loss.",
    "ORPOTrainer.get_batch_loss_metrics": "It adds up the parts.",
    "GKDTrainer.compute_loss": "It holds two models' logits for every token of a padded batch.",
    "GKDTrainer.generalized_jsd_loss": "It takes those logits whole.",
}
"""Never called. snaketune has its own in their place, which must follow when they change."""
