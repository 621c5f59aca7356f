#pragma once

#include <array>
#include <string_view>

// What each key of TRL's SFT script means here, if trl_config.cc does not translate it.
namespace graft::config {

/// The same setting under another name.
struct TrlRename {
  std::string_view key;
  std::string_view flag;
  /// TRL's default, where ours differs.
  std::string_view fallback;
  bool needs_peft = false;
};

inline constexpr std::array kTrlRenames = {
    TrlRename{"model_name_or_path", "model"},
    TrlRename{"output_dir", "output", "trainer_output"},
    TrlRename{"overwrite_output_dir", "overwrite"},
    TrlRename{"learning_rate", "lr", "2e-5"},
    TrlRename{"weight_decay", "weight-decay"},
    TrlRename{"max_grad_norm", "clip"},
    TrlRename{"seed", "seed", "42"},
    TrlRename{"router_aux_loss_coef", "router-aux-loss"},
    TrlRename{"chat_template_path", "chat-template"},
    TrlRename{"lora_r", "rank", "16", true},
    TrlRename{"lora_alpha", "alpha", "32", true},
    TrlRename{"lora_dropout", "dropout", "0.05", true},
    TrlRename{"lora_target_modules", "targets", "", true},
    TrlRename{"use_rslora", "rslora", "", true},
};

/// For a suggestion: the flag that does the job of these keys of TRL's or PEFT's.
inline constexpr auto kTrlRelatives = std::to_array<std::array<std::string_view, 2>>({
    {"per_device_train_batch_size gradient_accumulation_steps", "batch-size"},
    {"num_train_epochs", "epochs"},
    {"max_steps", "steps"},
    {"lr_scheduler_type", "schedule"},
    {"warmup_steps warmup_ratio", "warmup"},
    {"max_seq_length", "max-length"},
    {"eval_steps", "eval-every"},
    {"save_steps", "save-every"},
    {"resume_from_checkpoint", "resume"},
    {"target_modules", "targets"},
    {"load_in_4bit load_in_8bit", "quantize"},
    {"bf16 fp16 dtype", "precision"},
    {"max_new_tokens", "max-tokens"},
});

/// Keys that may only be empty or have one of these values.
struct TrlLimit {
  std::string_view keys;
  std::string_view values;
  std::string_view why;
};

/// Any other value would train something else, so it is an error.
inline constexpr std::array kTrlRefusals = {
    TrlLimit{"use_dora", "false", "DoRA is not supported"},
    TrlLimit{"lora_modules_to_save", "", "to train whole modules, use @method=full"},
    TrlLimit{"lora_target_parameters", "", "give @targets both all-linear and experts"},
    TrlLimit{"lora_task_type", "CAUSAL_LM", "only causal language models are trained"},
    TrlLimit{"model_revision", "main", "download that revision, and name its folder"},
    TrlLimit{"bnb_4bit_quant_type", "nf4", "use nf4"},
    TrlLimit{"neftune_noise_alpha label_smoothing_factor", "0 0.0", "it is not supported"},
    TrlLimit{"loss_type", "nll chunked_nll", "the loss is the cross-entropy"},
    TrlLimit{"completion_only_loss", "true", "to train on prompts too, make them `text` rows"},
    TrlLimit{"dataset_text_field", "text", "name the column `text`"},
    TrlLimit{"truncation_mode", "keep_start", "long rows keep their start"},
    TrlLimit{"eos_token", "", "a turn ends with the template's token, and a text with the model's"},
    TrlLimit{"load_best_model_at_end", "false", "the result is the last step's"},
    TrlLimit{"dataloader_drop_last", "false", "an epoch's last step may be short"},
    TrlLimit{"average_tokens_across_devices", "true", "the loss is a mean over all ranks"},
    TrlLimit{"ignore_data_skip", "false", "a run resumes exactly"},
    TrlLimit{"lr_scheduler_kwargs optim_args optim_target_modules model_init_kwargs "
             "dataset_kwargs label_names",
             "{}", "it is not supported"},
};

/// The run can do without, so any other value gets a warning.
inline constexpr std::array kTrlCaveats = {
    TrlLimit{"packing eval_packing", "false",
             "nothing is padded anyway, but a step takes that many rows, not packs; raise "
             "@batch-size to match"},
    TrlLimit{"assistant_only_loss", "true", "only the assistant's turns are trained"},
    TrlLimit{
        "push_to_hub", "false",
        "nothing is uploaded; use `hf upload`, without saves/ and report.html, which quotes rows"},
    TrlLimit{"report_to", "none tensorboard", "metrics go to metrics.jsonl and TensorBoard"},
    TrlLimit{"save_total_limit", "2", "the two newest checkpoints are kept"},
    TrlLimit{"save_only_model", "false", "a checkpoint holds the optimizer too"},
    TrlLimit{"eval_on_start eval_delay", "false 0", "validation follows @eval-every alone"},
    TrlLimit{"data_seed", "", "@seed decides the order"},
    TrlLimit{"fsdp fsdp_config deepspeed parallelism_config", "false",
             "use @ranks, @shard and the --*-parallel flags"},
    TrlLimit{"env", "{}", "set the variables in the shell"},
};

/// These only tune PyTorch's speed, memory or logs, or go with a key above. `*` ends a prefix.
inline constexpr std::string_view kTrlIdleKeys =
    "accelerator_config activation_* attn_implementation auto_find_batch_size batch_eval_metrics "
    "bf16_full_eval bnb_4bit_quant_storage dataloader_* dataset_num_proc dataset_streaming ddp_* "
    "debug disable_tqdm do_eval do_predict do_train enable_jit_checkpoint eval_accumulation_steps "
    "eval_do_concat_batches eval_use_gather_object fp16_full_eval full_determinism "
    "gradient_checkpointing* greater_is_better group_by_length hub_* ignore_bias_buffers "
    "include_for_metrics include_num_input_tokens_seen length_column_name liger_kernel_config "
    "local_rank log_* logging_* metric_for_best_model packing_strategy pad_to_multiple_of "
    "pad_token "
    "padding_free per_device_eval_batch_size prediction_loss_only project remove_unused_columns "
    "restore_callback_states_from_checkpoint run_name save_on_each_node shuffle_dataset "
    "skip_memory_metrics streaming tf32 torch_compile* torch_empty_cache_steps trackio_* "
    "trust_remote_code use_bnb_nested_quant use_cache use_liger_kernel";

}  // namespace graft::config
