# accelerate launch --config_file recipes/accelerate/fsdp.yaml -m hf_posenc train RECIPE --out DIR
# Not run on a GPU. Set num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # Each process loads the weights straight to its GPU.
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
