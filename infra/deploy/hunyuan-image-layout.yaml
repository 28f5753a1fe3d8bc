# How vLLM-Omni lays HunyuanImage-3.0 out: two GPUs reason, and two draw. For eight GPUs of 80 GB, give each
# stage four devices and a tensor_parallel_size of 4.
# The stages talk through shared memory, because the server's default needs Mooncake and RDMA devices.
pipeline: hunyuan_image_3_moe
trust_remote_code: true
async_chunk: false

connectors:
  shared_memory: {name: SharedMemoryConnector}

edges:
  - {from: 0, to: 1, window_size: -1, max_inflight: 1}

stages:
  - stage_id: 0
    devices: "0,1"
    tensor_parallel_size: 2
    gpu_memory_utilization: 0.95
    enforce_eager: true
    max_num_seqs: 1
    max_num_batched_tokens: 32768
    hf_overrides:
      rope_parameters: {rope_type: default, mrope_section: [0, 32, 32]}
    omni_kv_config: {need_send_cache: true}
    output_connectors: {to_stage_1: shared_memory}
    default_sampling_params:
      temperature: 0.0
      max_tokens: 8192
      # The drawing stage reads the tags in what this one writes.
      skip_special_tokens: false
      include_stop_str_in_output: true

  - stage_id: 1
    devices: "2,3"
    parallel_config: {tensor_parallel_size: 2, enable_expert_parallel: true}
    distributed_executor_backend: mp
    enforce_eager: true
    max_num_seqs: 1
    omni_kv_config: {need_recv_cache: true}
    input_connectors: {from_stage_0: shared_memory}
