"""The methods and attributes through which EasyDeL lets a script change training."""

from easydel_like.compat.arguments import OWN_LOSS
from easydel_like.compat.hooks import hooks_with

OPTIMIZER_REMEDY = "Set optimizer and scheduler, or pass an optax transform as optimizer."
TRAINER_HOOKS = {
    **hooks_with(
        "The step is built in. Set label_smoothing_factor or z_loss, or choose the trained tokens "
        f"with a labels column. {OWN_LOSS}",
        """
        compute_loss configure_functions sharded_train_step_function sharded_eval_step_function
        initialize_trainer_utils
        """,
    ),
    **hooks_with(
        "Prepare the rows first, and pass them when you make the trainer.",
        """
        create_collate_function create_collect_function configure_dataloader configure_dataloaders
        dataloader_train dataloader_eval dataset_train dataset_eval _prepare_dataset
        _prepare_packed_dataloader _prepare_non_packed_dataloader
        """,
    ),
    **hooks_with(OPTIMIZER_REMEDY, "tx scheduler"),
    **hooks_with(
        "Describe the model in TrainArguments, and pass its weights to train().",
        """
        configure_model initialize_state initialize_state_function sharded_state
        create_sharded_state_from_params_function
        """,
    ),
    **hooks_with("Set it in TrainArguments.", "max_training_steps max_evaluation_steps"),
    **hooks_with(
        "Checkpoints have one format. Write more files in a Callback.",
        "_save_state checkpoint_manager",
    ),
}
ARGUMENT_HOOKS = {
    "get_optimizer_and_scheduler": OPTIMIZER_REMEDY,
    "get_mesh": "Set sharding_array.",
    "get_path": "Set save_dir and model_name.",
    "get_streaming_checkpointer": "Set save_steps and save_total_limit.",
    "get_wandb_init": "Set use_wandb and wandb_entity, or pass a Callback.",
    "get_board": "Set use_tensorboard, or pass a Callback.",
}
EVAL_REMEDY = "With do_eval, training does not call it. Set do_eval=False, and call it afterwards."
