"""Splatfacto cannot train on a CPU, so its run is put together from its own config, dataparser and trainer."""

import copy
import signal
from types import SimpleNamespace

import pytest
import run_faults as faults
import torch
from nerfstudio.configs.method_configs import all_methods
from nerfstudio.data.dataparsers.colmap_dataparser import ColmapDataParserConfig
from nerfstudio.engine.optimizers import Optimizers
from nerfstudio.engine.trainer import Trainer
from run_commands import checkpoints, folder_of, latest, metrics_of, new_run, resume, run, summary_of

MEANS = "_model.gauss_params.means"


@pytest.fixture(scope="module")
def splatfacto(detailed_capture, tmp_path_factory):
    """A finished run with one degree of harmonics, in a frame that is not our dataparser's."""
    output = tmp_path_factory.mktemp("splatfacto")
    capture = detailed_capture  # Nerfstudio's parsers give no tracks.
    parser = ["colmap", "--colmap-path", "sparse/0", "--scale-factor", 0.5]
    run(*new_run(capture, output, "--pipeline.model.sh-degree", 1, *parser)).succeeded()
    state = latest(folder_of(output))["pipeline"] | {"_model.lpips.net.lin0.model.1.weight": torch.zeros(1, 64, 1, 1)}

    config = copy.deepcopy(all_methods["splatfacto"])
    config.output_dir, config.timestamp, config.pipeline.datamanager.data = output, "run", capture
    config.pipeline.model.sh_degree = 1
    config.pipeline.datamanager.dataparser = ColmapDataParserConfig(
        data=capture, colmap_path=capture / "sparse/0", scale_factor=0.5
    )
    config.save_config()
    outputs = config.pipeline.datamanager.dataparser.setup().get_dataparser_outputs()
    outputs.save_dataparser_transform(config.get_base_dir() / "dataparser_transforms.json")
    trainer = SimpleNamespace(
        config=config,
        checkpoint_dir=config.get_checkpoint_dir(),
        pipeline=SimpleNamespace(state_dict=lambda: state),
        optimizers=Optimizers(config.optimizers, {"means": [torch.nn.Parameter(state[MEANS])]}),
        grad_scaler=torch.cuda.amp.GradScaler(enabled=False),
    )
    Trainer.save_checkpoint(trainer, 29_999)
    psnr = summary_of(folder_of(output))["psnr"]
    return SimpleNamespace(folder=config.get_base_dir(), state=state, psnr=psnr)


def test_its_gaussians_are_repaired_in_a_run_of_their_own(splatfacto, tmp_path):
    with pytest.raises(Exception, match="numpy"):
        latest(splatfacto.folder)
    flags = ["--max-num-iterations", 100, "--pipeline.model.refine-every", 10, "--vis", "tensorboard"]
    kill = faults.at_step(3, faults.receive, signal.SIGKILL)
    resume(splatfacto.folder / "nerfstudio_models", *flags, cwd=tmp_path, before=kill)
    (folder,) = tmp_path.glob("outputs/*/splatfacto-lpm/*")
    assert torch.equal(latest(folder)["pipeline"][MEANS], splatfacto.state[MEANS])

    resume(folder).succeeded()
    assert latest(folder)["step"] == 99
    assert metrics_of(folder)[-1]["lpm_zones"] > 0
    assert summary_of(folder)["psnr"] > splatfacto.psnr
    assert [path.name for path in checkpoints(splatfacto.folder)] == ["step-000029999.ckpt"]


def test_a_checkpoint_of_another_kind_of_model_is_refused(capture, tmp_path):
    torch.save({"step": 5, "pipeline": {"_model.field.aabb": torch.zeros(2, 3)}}, tmp_path / "step-000000005.ckpt")
    resume(tmp_path, "--data", capture).refused("holds no Gaussians")
