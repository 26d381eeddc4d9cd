"""What we know of axolotl's vocabulary beyond the run configuration's own keys."""

RENAMED = {
    "max_seq_length": "sequence_len",
    "streaming_multipack_buffer_size": "streaming_buffer_size",
    "model_config": "overrides_of_model_config",
    "model_revision": "revision_of_model",
    "cosine_min_lr_ratio": "min_lr_ratio",
    "evaluation_strategy": "eval_strategy",
    "shuffle_merged_datasets": "shuffle",
    "bfloat16": "bf16",
    "sequence_parallel_degree": "context_parallel_size",
    "tiled_mlp": "use_scan_mlp",
    "dpo_beta": "rl_beta",
    "noisy_embedding_alpha": "neftune_noise_alpha",
}
# Axolotl takes 0 in these, and -1 in max_steps, for unset.
UNSET_AT_ZERO = (
    "max_steps",
    "eval_steps",
    "evals_per_epoch",
    "save_steps",
    "saves_per_epoch",
    "early_stopping_patience",
    "logging_steps",
    "min_sample_len",
    "profiler_steps",
)
DEFAULT_SAVE_STEPS = 500  # as in transformers

# Keys of an entry of `datasets`.
ENTRY_RENAMED = {"train_on_split": "split", "conversation": "chat_template", "text_column": "field"}
ENTRY_NO_EFFECT = ("trust_remote_code", "preprocess_shards", "strict", "template_thinking_key")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # of a message; read unasked
ENTRY_UNSUPPORTED = {
    **dict.fromkeys(("shards", "shards_idx"), "Take a part with split, such as 'train[:10%]'."),
    **dict.fromkeys(("field_human", "field_model"), "Name the speakers under roles."),
    "message_field_training_detail": "To train on parts of a text, use type: input_output.",
    "split_thinking": "Reasoning between the template's tags is found without it, so leave it out.",
    "input_transform": "From Python, give the entry a formatting_func.",
    "skip": "Leave the first rows out with split, such as 'train[1000:]'.",
}
# Axolotl's copies of templates that these families' tokenizers carry.
FAMILY_TEMPLATES = (
    "qwen_25",
    "qwen2_vl",
    "qwen3",
    "qwen3_5",
    "gemma4",
    "phi_35",
    "phi_4",
    "llama3_2_vision",
    "mistral_v2v3",
    "mistral_v3_tekken",
)

PARALLEL_SIZES = (
    "dp_replicate_size",
    "dp_shard_size",
    "tensor_parallel_size",
    "context_parallel_size",
    "expert_parallel_size",
)

# Keys that turn into other keys.
DERIVED = frozenset(
    {"fsdp", "fsdp_config", "optim_args", "lr_scheduler_kwargs", "plugins", "batch_size"}
    | {"trl", "orpo_alpha", "num_labels", "use_dynamic_finetuning", "hub_strategy"}
    | {*PARALLEL_SIZES, "llmcompressor", "eta_min", "streaming", "fp16", "float16", "float32"}
    | {"pretraining_dataset", "pretrain_multipack_attn", "chat_template_kwargs"}
    | {"activation_checkpointing"}
)

# Switches for torch, CUDA or axolotl's own plumbing. None changes the maths.
NO_EFFECT = frozenset(
    """
    strict debug local_rank device device_map model_type type_of_model tokenizer_type
    tokenizer_use_fast base_model_config is_llama_derived_model is_mistral_derived_model
    is_qwen_derived_model tf32 flash_attention xformers_attention sdp_attention flex_attention
    eager_attention attn_implementation flash_attn_cross_entropy flash_attn_rms_norm
    flash_attn_fuse_qkv flash_attn_fuse_mlp gradient_checkpointing_kwargs
    liger_rope liger_rms_norm liger_layer_norm liger_glu_activation liger_swiglu
    liger_cross_entropy liger_fused_linear_cross_entropy cut_cross_entropy chunked_cross_entropy
    lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_fan_in_fan_out lora_on_cpu torch_compile
    torch_compile_backend torch_compile_mode deepspeed fsdp_version ddp ddp_timeout
    ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers dataset_processes
    dataset_num_proc dataset_keep_in_memory dataloader_num_workers dataloader_pin_memory
    dataloader_prefetch_factor sample_packing_group_size sample_packing_bin_size
    sample_packing_eff_est group_by_length remove_unused_columns save_safetensors
    save_only_model save_first_step gpu_memory_limit max_memory low_cpu_mem_usage
    bnb_config_kwargs hf_use_auth_token wandb_watch wandb_log_model wandb_run_id
    loss_watchdog_threshold loss_watchdog_patience eval_table_max_new_tokens
    include_tokens_per_second gc_steps block_b tokenizer_legacy is_falcon_derived_model
    flash_optimum sage_attention unsloth_cross_entropy_loss unsloth_lora_mlp unsloth_lora_qkv
    unsloth_lora_o unsloth_rms_norm unsloth_rope chunked_cross_entropy_num_chunks
    tiled_mlp_num_shards embeddings_skip_upcast qlora_sharded_model_loading
    peft_autocast_adapter_dtype fsdp_final_state_dict_type deepcompile torchdistx_path
    torch_empty_cache_steps multipack_real_batches sample_packing_mp_start_method
    skip_prepare_dataset include_tkps experimental_skip_move_to_device
    tokenizer_save_jinja_files use_kernels dataloader_persistent_workers
    processor_type merge_lora_method dpo_padding_free dpo_use_logits_to_keep
    dpo_use_liger_kernel rl_adapter_ref_model
    fused_attn_kernel gemma4_hybrid_attn_impl lora_embedding_kernel liger_rms_norm_gated
    use_scattermoe use_sonicmoe expert_backend
    experts_implementation moe_grouped_backend moe_dequant_chunk_size moe_bnb_fast
    autotune_cache_path autotune_profiles quack_autotune sonicmoe_lora_split heads_k_stride
    ring_attn_func tiled_mlp_use_original_mlp flex_attn_compile_kwargs expert_parallel_backend
    expert_parallel_num_nvl_bytes expert_parallel_num_rdma_bytes expert_parallel_save_dispatch
    expert_parallel_fallback_on_unsupported expert_parallel_dispatch_chunks
    expert_parallel_token_capacity tokenizer_use_mistral_common quantize_moe_experts
    mean_resizing_embeddings shuffle_before_merging_datasets pretrain_multipack_buffer_size
    model_quantization_config_kwargs cls_model_config
    """.split()  # noqa: SIM905
)
# Why some of them have none.
REASONS = {
    "tokenizer_use_mistral_common": "the checkpoint's own tokenizer and chat template are used",
    "quantize_moe_experts": "load_in_4bit and load_in_8bit always cover the experts",
    "expert_parallel_token_capacity": "no token is ever dropped",
    "mean_resizing_embeddings": "new tokens always start at the mean",
    "shuffle_before_merging_datasets": "shuffle decides the order",
}

# Keys of `fsdp_config`, without their `fsdp_` prefix.
FSDP_SWITCHES = {
    "offload_params": "fsdp_offload_params",
    "activation_checkpointing": "gradient_checkpointing",
}
FSDP_NO_EFFECT = frozenset(
    """
    limit_all_gathers sync_module_states use_orig_params cpu_ram_efficient_loading
    auto_wrap_policy version transformer_layer_cls_to_wrap state_dict_type final_state_dict_type
    sharding_strategy backward_prefetch forward_prefetch reshard_after_forward min_num_params
    cpu_offload_pin_memory
    """.split()  # noqa: SIM905
)


def _each(names: str, remedy: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), remedy)


NO_OTHER_WAY = "Nothing here does the same, so remove it."
BY_A_CALLBACK = "Set use_tensorboard or wandb_project, or log from an easydel_like.Callback."
BY_A_TEACHER = "Set teacher_model, which distils from the teacher's whole distribution."
BY_UNFREEZING = "To train only some layers or modules, list them in unfrozen_parameters."
BY_THE_HARNESS = "Set eval_tasks, or run lm-evaluation-harness on the export."
BY_A_SLICE = "Take a part of a data set with its split, such as 'train[:10%]'."
# Refused when set to anything true, each with its remedy.
UNSUPPORTED = {
    **_each(
        """relora relora_steps relora_warmup_steps relora_cpu_offload relora_prune_ratio
        relora_anneal_steps jagged_restart_steps jagged_restart_warmup_steps
        jagged_restart_anneal_steps""",
        "To restart an adapter, set merge_lora: true and train a new one on the merged model.",
    ),
    **_each(
        "lisa_n_layers lisa_step_interval lisa_layers_attribute spectrum_top_fraction",
        BY_UNFREEZING,
    ),
    **_each(
        "gptq gptq_groupsize gptq_model_v1 peft loftq_config",
        "For an adapter on a quantised base, set adapter: qlora with the unquantised model.",
    ),
    **_each(
        "qat quantization",
        "Train with adapter: qlora or in full precision, and quantise the export afterwards.",
    ),
    **_each("use_mlflow mlflow_tracking_uri mlflow_experiment_name mlflow_run_name", BY_A_CALLBACK),
    **_each("hf_mlflow_log_artifacts use_comet comet_project_name use_trackio", BY_A_CALLBACK),
    **_each("trackio_project_name trackio_run_name trackio_space_id", BY_A_CALLBACK),
    **_each("use_otel_metrics otel_metrics_host otel_metrics_port", BY_A_CALLBACK),
    **_each(
        "use_ray ray_num_workers", "Run the same command on every host, as in docs/guides/pods.md."
    ),
    **_each("kd_trainer kd_alpha kd_ce_alpha kd_temperature kd_normalize_topk", BY_A_TEACHER),
    **_each("do_bench_eval bench_dataset lm_eval_tasks", BY_THE_HARNESS),
    **_each(
        "do_causal_lm_eval eval_causal_lm_metrics",
        "Set eval_table_size to see answers, or eval_tasks to score them.",
    ),
    **_each("dataset_shard_num dataset_shard_idx", BY_A_SLICE),
    **_each(
        "curriculum_sampling sample_packing_sequentially",
        "To train in file order, set shuffle: false and sample_packing: false.",
    ),
    **_each(
        "lr_groups optim_target_modules",
        "Set embedding_lr or loraplus_lr_ratio, or from Python pass optax.multi_transform as "
        "optimizer.",
    ),
    **_each(
        "lr_quadratic_warmup lr_div_factor adam_beta3 adam_epsilon2",
        "From Python, pass an optax transform with its own schedule as optimizer.",
    ),
    **_each(
        "max_packed_sequence_len",
        "Set sample_packing: true, which fills rows of sequence_len and keeps examples apart.",
    ),
    **_each(
        "process_reward_model dpo_use_weighting use_eaft eaft_alpha eaft_k",
        "Write it as an objective of your own; docs/guides/objectives.md shows how.",
    ),
    **_each("peft_layer_replication shrink_embeddings", NO_OTHER_WAY),
    "fp8": "For faster matmuls under an adapter, set int8_matmul: true.",
    "s2_attention": "For long rows, set context_parallel_size, which keeps attention exact.",
    "auto_find_batch_size": "Set global_batch_size, and micro_batch_size: auto.",
    "cosine_constant_lr_ratio": "Set min_lr_ratio, or lr_scheduler: warmup_stable_decay.",
    "added_tokens_overrides": "Rename them in a copy of the tokenizer, and set tokenizer_config.",
    "default_system_message": "Give the rows a system column, or put it in chat_template_jinja.",
    "dataloader_drop_last": "A short last batch is filled with weightless rows, so leave it out.",
    "eval_sequence_len": "Run `easydel-like evaluate` afterwards, with its own --sequence-len.",
    "model_quantization_config": "A quantised release is read without it. To hold the base in 4 "
    "bits, set adapter: qlora.",
    "reinit_weights": "From Python, give Trainer a model and params=model.init_params().",
    "dpo_norm_loss": "Set dpo_loss_type: sigmoid_norm.",
    "sync_ref_model": "To renew the reference, start a new run from the export.",
    "rpo_alpha": "Set dpo_loss_type: [sigmoid, sft], with it as the second of dpo_loss_weights.",
    "push_dataset_to_hub": "To reuse the tokens, set dataset_prepared_path.",
    "rope_scaling": "Put it under overrides_of_model_config.",
}

# Plugins, by their class.
KERNEL_PLUGINS = ("LigerPlugin", "CutCrossEntropyPlugin", "KernelsPlugin")
HONOURED_PLUGINS = {  # with the key that each acts through
    "ExpertParallelPlugin": "expert_parallel_size",
    "LLMCompressorPlugin": "llmcompressor",
}
PLUGIN_REMEDIES = {
    "KDPlugin": BY_A_TEACHER,
    "SpectrumPlugin": BY_UNFREEZING,
    "LMEvalPlugin": BY_THE_HARNESS,
    "SwanLabPlugin": BY_A_CALLBACK,
}
ANY_PLUGIN_REMEDY = "From Python, a run takes callbacks, an objective and an optax optimiser."

OPTIMIZERS = {
    **dict.fromkeys(
        """
        adamw_torch adamw_torch_fused adamw_torch_xla adamw_hf adamw_apex_fused adamw_bnb_8bit
        adamw_8bit adamw_torch_8bit adamw_torch_4bit paged_adamw_32bit paged_adamw_8bit
        adamw_anyprecision optimi_adamw ao_adamw_8bit ao_adamw_4bit
        """.split(),  # noqa: SIM905
        "adamw",
    ),
    **dict.fromkeys(
        ("lionw", "lion_pytorch", "lion_32bit", "lion_8bit", "paged_lion_32bit", "paged_lion_8bit"),
        "lion",
    ),
}
BUILT_IN_OPTIMIZER_KEYS = ["weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"]

SCHEDULERS = {"cosine_with_min_lr": "cosine", "wsd": "warmup_stable_decay"}
SCHEDULER_ARGUMENTS = {
    "num_decay_steps": "decay_steps",
    "decay_type": "decay_type",
    "min_lr_ratio": "min_lr_ratio",
    "min_lr_rate": "min_lr_ratio",
}
DECAY_KEYS = ["decay_steps", "decay_type"]

# EasyDeL's spellings, which a YAML file may use too.
ATTENTION_MECHANISMS = {
    "normal": "vanilla",
    "sharded_vanilla": "vanilla",
    "cudnn": "flash",
    "local_ring": "ring",
    "wise_ring": "ring",
}
RECOMPUTATION_POLICIES = {
    "nothing_saveable": True,
    "everything_saveable": False,
    "checkpoint_dots": False,
    "checkpoint_dots_with_no_batch_dims": False,
    # These are axolotl's. Each of them also recomputes every layer.
    **dict.fromkeys(("offload", "offload_disk", "unsloth"), True),
}
