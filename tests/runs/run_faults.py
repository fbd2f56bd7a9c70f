"""Things that go wrong at a chosen step. Each is called in the training process, before the command starts."""

import os
import resource
import signal
from functools import partial

import torch
import viser

from lpm_nerfstudio import store
from lpm_nerfstudio.density.population import Population
from lpm_nerfstudio.plugin.model import LpmModel
from lpm_nerfstudio.plugin.runs import folder


def at_step(step, fault, *arguments):
    return partial(_arrange, step, fault, arguments)


def _arrange(when, fault, arguments):
    usual = LpmModel.step_cb

    def step_cb(self, optimizers, step):
        usual(self, optimizers, step)
        if step == when:
            with torch.no_grad():
                fault(self, *arguments)

    LpmModel.step_cb = step_cb


def receive(model, kind):
    os.kill(os.getpid(), kind)


def die_while_saving(model):
    def half_save(contents, file):
        file.write(b"PK\x03\x04 and no more")
        file.flush()
        receive(model, signal.SIGKILL)

    torch.save = half_save


def die_while_caching(kind):
    """When the entry is written but not yet in its place."""
    usual = store._describe

    def describe(folder):
        return receive(None, signal.SIGKILL) if folder.parent.name == kind else usual(folder)

    store._describe = describe


def fill_disk(model):
    """The system refuses to let any file grow to the size of a checkpoint."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def overwrite(model, names, rows, value):
    for name in names:
        model.gauss_params[name][rows] = value


def poison_and_stop(model):
    overwrite(model, ["means"], slice(3), torch.nan)
    receive(model, signal.SIGTERM)


def run_out_of_memory(model, times):
    usual, left = model.get_loss_dict, [times]

    def get_loss_dict(*arguments):
        left[0] -= 1
        if left[0] >= 0:
            torch.empty(2**60, dtype=torch.uint8)
        return usual(*arguments)

    model.get_loss_dict = get_loss_dict


def hold_at_most(model, count):
    """Memory runs out in the middle of any growth beyond this many Gaussians."""
    usual = Population.replace

    def replace(self, removed, added, *arguments, **options):
        if added and int((~removed).sum()) + sum(len(rows["means"]) for rows in added) > count:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return usual(self, removed, added, *arguments, **options)

    Population.replace = replace


def take_hours_a_step_and_die_at(step):
    folder.MOST_UNSAVED_SECONDS = 0
    _arrange(step, receive, [signal.SIGKILL])


def announce_loads():
    usual = torch.load

    def load(path, map_location, *arguments, **options):
        if map_location != "meta":
            print(f"Loading every value of {path.name}")
        return usual(path, map_location, *arguments, **options)

    torch.load = load


def announce_tunnels():
    viser.ViserServer.request_share_url = lambda _: print("A tunnel opens")


def pretend_to_have_a_gpu_without_nvcc():
    torch.cuda.is_available = lambda: True
    os.environ.update(PATH="", CUDA_HOME=os.devnull)


def require_few_drawn(model):
    assert 0 < model.info["radii"].numel() < model.num_points / 4
