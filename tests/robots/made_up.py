"""Makes a small robot with four legs, which a test can give the oddities of real robots' models."""

from xml.etree import ElementTree

import torch

from mpstrain.env import Context
from mpstrain.robots import Motor, Robot, velocity_task

LEGS = {
    f"{end}_{side}": (x, y)
    for end, x in (("fore", 0.2), ("hind", -0.2))
    for side, y in (("left", 0.12), ("right", -0.12))
}
JOINTS = [f"{leg}_{joint}" for leg in LEGS for joint in ("splay", "hip", "knee")]
MOTOR = Motor(kp=50, kv=1.5, torque=25, armature=0.01, action_limit=0.5)
POSE = {"hip": 0.6, "knee": -1.2}
MASS = 6 + 4 * (0.6 + 0.25 + 0.05)
# Two links of 0.18 m, each 0.6 rad from upright, stand on a ball.
HEIGHT = 0.317


def mjcf(size=1.0):
    legs = "".join(
        f"""<body name="{leg}_thigh" pos="{x * size} {y * size} 0">
          <joint name="{leg}_splay" axis="1 0 0" range="-0.8 0.8"/><joint name="{leg}_hip" range="-1.5 1.5"/>
          <geom fromto="0 0 0 0 0 {-0.18 * size}" mass="0.6"/>
          <body name="{leg}_shin" pos="0 0 {-0.18 * size}">
            <joint name="{leg}_knee" range="-2.2 0.1"/><geom fromto="0 0 0 0 0 {-0.16 * size}" mass="0.25"/>
            <body name="{leg}_paw" pos="0 0 {-0.18 * size}">
              <geom type="sphere" size="{0.02 * size}" mass="0.05"/>
            </body>
          </body>
        </body>"""
        for leg, (x, y) in LEGS.items()
    )
    return ElementTree.fromstring(f"""<mujoco><compiler angle="radian"/>
      <default><joint axis="0 1 0"/><geom type="capsule" size="0.012"/></default>
      <worldbody><body name="torso" pos="0 0 1"><freejoint/>
        <frame><geom type="box" size="0.24 0.08 0.05" mass="6"/>{legs}</frame>
      </body></worldbody>
    </mujoco>""")


def add(where, text):
    """Returns a change to the model. Where it has LEG, it is made for each leg."""

    def change(root):
        for leg in LEGS if "LEG" in where + text else [""]:
            root.find(where.replace("LEG", leg)).append(ElementTree.fromstring(text.replace("LEG", leg)))

    return change


def give(where, **attributes):
    return lambda root: [root.find(where.replace("LEG", leg)).attrib.update(attributes) for leg in LEGS]


def body(name):
    return f".//body[@name='{name}']"


def robot(folder, *changes, file="robot.xml", size=1.0, **fields):
    root = mjcf(size)
    for change in changes:
        change(root)
    ElementTree.ElementTree(root).write(folder / file)
    return described(folder / file, **fields)


def described(file, **fields):
    usual = {"motors": {".": MOTOR}, "standing_pose": POSE, "feet": [f"{leg}_paw" for leg in LEGS]}
    return Robot(name="made_up", model_file=file, **usual | {"mirror": ("left", "right")} | fields)


def build(task, worlds=2, simulator="mujoco", **options):
    """Takes a robot or a task. Nothing is randomised unless `options` say so."""
    task = velocity_task(task) if isinstance(task, Robot) else task
    context = Context(num_envs=worlds, seed=0, device=torch.device("cpu"), simulator=simulator)
    made = task(context, **{"randomize": {"enabled": False}} | options)
    made.reset(torch.ones(worlds, dtype=torch.bool))
    return made


def after(made, steps=25, action=0.0):
    """Returns the world after this many steps, in which no episode may fail."""
    for _ in range(steps):
        assert not made.step(torch.zeros(made.num_envs, made.spec.action_dim) + action).terminated.any()
    return made._look(made.simulator.state())
