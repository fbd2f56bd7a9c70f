"""Probes and faults for jobs of several ranks. Each is called before the command starts, and forked ranks keep it."""

import hashlib
import json
import os
import threading
from functools import partial

import psutil
import torch
import torch.distributed as dist

from lpm_nerfstudio.plugin.model import LpmModel
from lpm_nerfstudio.plugin.ranks import launch, replica
from lpm_nerfstudio.plugin.runs.step import Stepper
from lpm_nerfstudio.plugin.trainer import LpmTrainer
from lpm_nerfstudio.plugin.viewer.tracer import Tracer
from lpm_nerfstudio.render.cpu import adam


def forked(*arrangements):
    """A spawned rank would spend longer on its imports than on the test."""
    return partial(_fork, arrangements)


def _fork(arrangements):
    launch.START_METHOD = "fork"
    for arrange in arrangements:
        arrange()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def on_rank(model, chosen, fault, *arguments):
    if rank() == chosen:
        fault(model, *arguments)


def keep_diary(folder):
    """A line for each rank and step: its view, and a digest of all that it drew and stepped from."""
    usual = LpmModel.get_loss_dict

    def get_loss_dict(self, outputs, batch, metrics=None):
        if self.training:
            moments = [
                each for one in self.optimizers.values() for state in one.state.values() for each in state.values()
            ]
            tensors = [*self.parameters(), *moments, torch.tensor([self.scene_depth, self.dome.exists])]
            digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors))
            line = {"step": self.step, "view": batch["image_idx"], "count": self.num_points, "pid": os.getpid()}
            with (folder / f"rank-{rank()}.jsonl").open("a") as file:
                print(json.dumps(line | {"digest": digest.hexdigest()}), file=file)
        return usual(self, outputs, batch, metrics)

    LpmModel.get_loss_dict = get_loss_dict


def note_addresses(model, folder):
    sockets = psutil.Process().net_connections("inet")
    (folder / f"addresses-{rank()}.json").write_text(json.dumps([each.laddr.ip for each in sockets]))


def note_gradients_and_stand_still(path):
    gradients = []

    def update(self):
        named = self._pipeline.model.named_parameters()
        gradients.append({name: each.grad.clone() for name, each in named if each.grad is not None})
        if rank() == 0:
            torch.save(gradients, path)

    Stepper._update = update


def pause_and_render_at(step):
    """As the viewer's threads do."""
    usual = LpmTrainer._update_viewer_state

    def update_viewer_state(self, now):
        def render_and_go_on():
            with self.train_lock:
                self.pipeline.render_training_view(1)
                Tracer(self.pipeline).trace()
            print(f"Paused before step {self._start_step}")
            self.training_state = "training"

        usual(self, now)
        if now == step:
            self.training_state = "paused"
            threading.Timer(0.1, render_and_go_on).start()

    LpmTrainer._update_viewer_state = update_viewer_state


def pause_lpm(model):
    model.strategy.lpm.is_paused = True


def _fail_once(owner, name):
    usual = getattr(owner, name)

    def fail(*_):
        setattr(owner, name, usual)
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    setattr(owner, name, fail)


def have_no_room_for_moments(model):
    _fail_once(adam, "prepare")


def have_no_room_for_a_copy(model):
    _fail_once(replica, "_room_for")


def have_no_room_in_the_strategy(model):
    _fail_once(type(model.strategy), "_perturb")


def die_before_meeting():
    launch._follow = lambda *_: os._exit(1)
