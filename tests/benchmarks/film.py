"""Makes the README's picture of a G1 under `sim2sim`: `MUJOCO_GL=osmesa python -m tests.benchmarks.film RUN`."""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mpstrain.results.deploy.simulation import Conditions, Simulation
from mpstrain.results.deploy.subject import of_export
from mpstrain.results.deploy.trials import samples
from mpstrain.robots import G1
from mpstrain.robots.camera import Camera
from mpstrain.robots.model import RobotModel
from tests.testbed.cache import REPOSITORY

COMMANDS = {
    "forward at 0.8 m/s": (0.8, 0, 0),
    "turn left at 0.8 rad/s": (0, 0, 0.8),
    "right at 0.4 m/s": (0, -0.4, 0),
    "stand still": (0, 0, 0),
}
FPS, SECONDS_EACH, SIZE = 10, 2.5, (400, 300)


def pictures(run):
    subject, camera = of_export(run / "policy.onnx", run=run), Camera(RobotModel(G1))
    simulation = Simulation(subject.new_client(None), subject.facts, subject.model, Conditions())
    frames = samples(simulation, SECONDS_EACH * len(COMMANDS), FPS)
    for caption, command in COMMANDS.items():
        simulation.command = np.array(command, float)
        for _ in itertools.islice(frames, round(SECONDS_EACH * FPS)):
            picture = Image.fromarray(camera.draw(simulation.data.qpos)).resize(SIZE, Image.Resampling.LANCZOS)
            ImageDraw.Draw(picture).text((10, 8), f"Command: {caption}", font_size=16)
            yield picture.quantize(48)
    camera.close()


if __name__ == "__main__":
    first, *rest = pictures(Path(sys.argv[1]))
    first.save(REPOSITORY / "docs/walking.gif", save_all=True, append_images=rest, duration=1000 // FPS, loop=0)
