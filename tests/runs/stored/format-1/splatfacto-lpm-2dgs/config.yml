!!python/object:lpm_nerfstudio.plugin.run_config.LpmTrainerConfig
_target: !!python/name:nerfstudio.engine.trainer.Trainer ''
data: &id004 !!python/object/apply:pathlib.PosixPath
- /
- moved
- capture
experiment_name: scene
gradient_accumulation_steps: {}
load_checkpoint: null
load_config: null
load_dir: null
load_scheduler: true
load_step: null
log_gradients: false
logging: !!python/object:nerfstudio.configs.base_config.LoggingConfig
  local_writer: !!python/object:nerfstudio.configs.base_config.LocalWriterConfig
    _target: !!python/name:nerfstudio.utils.writer.LocalWriter ''
    enable: false
    max_log_size: 10
    stats_to_track: !!python/tuple
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Train Iter (time)
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Train Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Test PSNR
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Vis Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - Test Rays / Sec
    - !!python/object/apply:nerfstudio.utils.writer.EventName
      - ETA (time)
  max_buffer_size: 20
  profiler: none
  relative_log_dir: !!python/object/apply:pathlib.PosixPath []
  steps_per_log: 50
machine: !!python/object:lpm_nerfstudio.plugin.run_config.LpmMachineConfig
  device_type: cpu
  dist_url: auto
  machine_rank: 0
  num_devices: 1
  num_machines: 1
  seed: 3
max_num_iterations: 80
method_name: splatfacto-lpm-2dgs
mixed_precision: false
optimizers:
  bilateral_grid:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: &id001 !!python/name:torch.optim.adam.Adam ''
      beta2: 0.999
      eps: 1.0e-15
      lr: 0.002
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.DecayConfig
      _target: &id002 !!python/name:nerfstudio.engine.schedulers.ExponentialDecayScheduler ''
      lr_final: 0.0001
      lr_pre_warmup: 0
      max_steps: 80
      ramp: cosine
      warmup_steps: 3
  camera_opt:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: *id001
      beta2: 0.999
      eps: 1.0e-15
      lr: 0.0001
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.DecayConfig
      _target: *id002
      lr_final: 5.0e-07
      lr_pre_warmup: 0
      max_steps: 80
      ramp: cosine
      warmup_steps: 3
  features_dc:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: *id001
      beta2: 0.99
      eps: 1.0e-15
      lr: 0.005
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.AnnealConfig
      _target: &id003 !!python/name:nerfstudio.engine.schedulers.Scheduler ''
      decay: 1.0
      max_steps: 80
  features_rest:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: *id001
      beta2: 0.99
      eps: 1.0e-15
      lr: 0.0005
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.AnnealConfig
      _target: *id003
      decay: 1.0
      max_steps: 80
  means:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: *id001
      beta2: 0.99
      eps: 1.0e-15
      lr: 0.00064
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.AnnealConfig
      _target: *id003
      decay: 0.05
      max_steps: 80
  opacities:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: *id001
      beta2: 0.99
      eps: 1.0e-15
      lr: 0.05
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.AnnealConfig
      _target: *id003
      decay: 1.0
      max_steps: 80
  quats:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: *id001
      beta2: 0.99
      eps: 1.0e-15
      lr: 0.004
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.AnnealConfig
      _target: *id003
      decay: 1.0
      max_steps: 80
  scales:
    optimizer: !!python/object:lpm_nerfstudio.plugin.model_config.FusedAdamConfig
      _target: *id001
      beta2: 0.99
      eps: 1.0e-15
      lr: 0.01
      max_norm: null
      weight_decay: 0
    scheduler: !!python/object:lpm_nerfstudio.plugin.model_config.AnnealConfig
      _target: *id003
      decay: 1.0
      max_steps: 80
output_dir: !!python/object/apply:pathlib.PosixPath
- outputs
pipeline: !!python/object:lpm_nerfstudio.plugin.run_config.LpmPipelineConfig
  _target: !!python/name:nerfstudio.pipelines.base_pipeline.VanillaPipeline ''
  datamanager: !!python/object:lpm_nerfstudio.plugin.run_config.LpmDatamanagerConfig
    _target: !!python/name:nerfstudio.data.datamanagers.full_images_datamanager.FullImageDatamanager ''
    cache_images: gpu
    cache_images_type: uint8
    camera_res_scale_factor: 1.0
    data: *id004
    dataparser: !!python/object:lpm_nerfstudio.plugin.dataparser.CaptureParserConfig
      _target: !!python/name:lpm_nerfstudio.plugin.dataparser.CaptureParser ''
      data: *id004
      downscale_factor: null
      eval_mode: interval
      lens: auto
      max_instants: null
    eval_image_indices: !!python/tuple
    - 0
    eval_num_images_to_sample_from: -1
    eval_num_times_to_repeat_images: -1
    fps_reset_every: 100
    images_on_gpu: false
    masks_on_gpu: false
    matching: !!python/object:lpm_nerfstudio.matching.config.MatchingConfig
      matcher: tracks
      neighbours: 3
    max_thread_workers: null
    train_cameras_sampling_seed: 3
    train_cameras_sampling_strategy: random
  model: !!python/object:lpm_nerfstudio.plugin.model_config.LpmModelConfig
    _target: !!python/name:nerfstudio.models.splatfacto.SplatfactoModel ''
    background_color: random
    camera_optimizer: !!python/object:nerfstudio.cameras.camera_optimizers.CameraOptimizerConfig
      _target: !!python/name:nerfstudio.cameras.camera_optimizers.CameraOptimizer ''
      mode: 'off'
      optimizer: null
      rot_l2_penalty: 0.001
      scheduler: null
      trans_l2_penalty: 0.01
    collider_params:
      far_plane: 6.0
      near_plane: 2.0
    color_corrected_metrics: false
    cull_alpha_thresh: 0.02
    cull_scale_thresh: 0.5
    cull_screen_size: 0.15
    densify_grad_thresh: 0.0003
    densify_size_thresh: 0.01
    enable_collider: true
    eval_num_rays_per_chunk: 4096
    grid_shape: !!python/tuple
    - 16
    - 16
    - 8
    growth_share: 0.15
    harmonic_decay: 1.2
    host: !!python/object:lpm_nerfstudio.hosts.config.SurfelConfig
      distortion_from: 8
      distortion_weight: 1.0
      normal_weight: 0.05
      normals_from: 19
    loss_coefficients:
      rgb_loss_coarse: 1.0
      rgb_loss_fine: 1.0
    lpm: !!python/object:lpm_nerfstudio.density.config.LpmConfig
      anchor_weight: 0.2
      densify: true
      enabled: true
      error_quantile: 0.4
      insert: true
      most_densified: 0.02
      patch_share: 0.85
      prune: true
      reset: true
      reset_margin: 0.7
      reset_opacity: 0.02
      reset_views: 1
      seed: true
      threshold_factor: 0.5
      views_per_round: 4
    max_angular_size: 0.3
    max_gauss_ratio: 10.0
    max_gs_num: 400
    n_split_samples: 2
    noise_lr: 500000.0
    num_downscales: 2
    num_random: 50000
    opacity_penalty: 0.01
    output_depth_during_training: false
    prompt: null
    random_init: false
    random_scale: 10.0
    rasterize_mode: classic
    refine_every: 10
    relocate_every: 10
    reset_alpha_every: 4
    resolution_schedule: 13
    scale_penalty: 0.0
    sh_degree: 1
    sh_degree_interval: 3
    split_screen_size: 0.05
    ssim_lambda: 0.3
    stop_priors_at: 64
    stop_screen_size_at: 11
    stop_split_at: 70
    strategy: sampled
    use_absgrad: false
    use_bilateral_grid: false
    use_scale_regularization: false
    warmup_length: 1
project_name: nerfstudio-project
prompt: null
relative_model_dir: !!python/object/apply:pathlib.PosixPath
- nerfstudio_models
save_only_latest_checkpoint: true
start_paused: false
steps_per_eval_all_images: 5000
steps_per_eval_batch: 0
steps_per_eval_image: 500
steps_per_save: 2000
timestamp: run
use_grad_scaler: false
viewer: !!python/object:nerfstudio.configs.base_config.ViewerConfig
  camera_frustum_scale: 0.1
  default_composite_depth: true
  image_format: jpeg
  jpeg_quality: 75
  make_share_url: false
  max_num_display_images: 512
  num_rays_per_chunk: 32768
  quit_on_train_completion: false
  relative_log_filename: viewer_log_filename.txt
  websocket_host: 127.0.0.1
  websocket_port: null
  websocket_port_default: 7007
vis: tensorboard
