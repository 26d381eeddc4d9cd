"""The methods and attributes through which TRL and transformers let a script change training."""

from easydel_like.compat.arguments import OWN_LOSS
from easydel_like.compat.hooks import hooks_with

HOOKS = {
    **hooks_with(
        "The loss is compiled into the step. Set label_smoothing_factor or z_loss, or choose the "
        f"trained tokens with a labels column. {OWN_LOSS}",
        """
        compute_loss compute_loss_func label_smoother training_step compute_loss_context_manager
        autocast_smart_context_manager _get_num_items_in_batch _compute_loss dpo_loss
        odds_ratio_loss cpo_loss generalized_jsd_loss get_batch_loss_metrics concatenated_forward
        get_batch_logps compute_ref_log_probs
        """,
    ),
    **hooks_with(
        "Logits are never held whole. Loss and accuracy are built in, eval_tasks scores choices, "
        "and a callback's on_evaluate can add more.",
        "prediction_step evaluation_loop _evaluate compute_metrics preprocess_logits_for_metrics",
    ),
    **hooks_with(
        "Set optim and lr_scheduler_type, or pass optimizers=(an optax transform, None).",
        """
        create_optimizer create_scheduler create_optimizer_and_scheduler optimizer lr_scheduler
        get_optimizer_cls_and_kwargs optimizer_cls_and_kwargs get_decay_parameter_names
        _clip_grad_norm _get_grad_norm _get_learning_rate
        """,
    ),
    **hooks_with(
        "Prepare the rows first, as text, chats, or input_ids and labels. "
        "train_sampling_strategy='sequential' keeps their order.",
        """
        get_train_dataloader get_resumed_dataloader get_eval_dataloader _get_dataloader
        _get_train_sampler _get_eval_sampler get_batch_samples _prepare_input _prepare_inputs
        _prepare_dataset _prepare_packed_dataloader _prepare_non_packed_dataloader
        _remove_unused_columns _set_signature_columns_if_needed _get_collator_with_removed_columns
        tokenize_row build_tokenized_answer
        """,
    ),
    **hooks_with(
        "Use a TrainerCallback, which hears of each log, evaluation and save and can ask for them.",
        """
        log _maybe_log_save_evaluate _inner_training_loop _run_epoch _init_training_state
        _prepare_for_training _finalize_training set_initial_training_values floating_point_ops
        """,
    ),
    **hooks_with(
        "Checkpoints have one format. Write more files in a callback's on_save, and choose the "
        "best one with metric_for_best_model.",
        """
        _save _save_checkpoint _save_optimizer_and_scheduler _save_rng_state _get_output_dir
        _rotate_checkpoints _determine_best_metric _load_best_model _load_from_checkpoint
        _load_optimizer_and_scheduler _load_rng_state
        """,
    ),
    **hooks_with(
        "Pass a hub id or a folder as model, and set sharding_array.",
        """
        model_init call_model_init _wrap_model _move_model_to_device
        create_accelerator_and_postprocess
        """,
    ),
    **hooks_with(
        "Pass it when you make the trainer.",
        "model train_dataset eval_dataset data_collator processing_class tokenizer ref_model "
        "teacher_model",
    ),
}
# Methods that a script may call in TRL.
MISSING = {
    "predict": "Call evaluate(dataset) for metrics, or generate(prompts) for answers.",
    "create_model_card": "train() and save_model() write the card, as README.md.",
    "hyperparameter_search": "Train once for each setting, and compare with easydel_like.report.",
    **hooks_with("Pass only the callbacks that you want.", "remove_callback pop_callback"),
}
EVALUATE_REMEDY = "Evaluation during training does not call it. Use a callback's on_evaluate."
