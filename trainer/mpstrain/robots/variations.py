"""Gives each world a slightly different robot and floor, so that a policy carries over to a real one."""

import numpy as np
from numpy.typing import NDArray

from mpstrain.contract.config.task_options import Randomize
from mpstrain.env import Context
from mpstrain.host.seeds import derive
from mpstrain.robots.rig import Rig
from mpstrain.simulators.base import Variations


def draw_variations(rig: Rig, options: Randomize, context: Context) -> Variations:
    """Draws the variations once from the seed, so that a resumed run meets the same worlds."""
    model, torso = rig.model, rig.body(rig.robot.torso) if rig.robot.torso else rig.base
    random, worlds = np.random.default_rng(derive(context.seed, "variations")), context.num_envs
    fields: dict[str, NDArray[np.float64]] = {}

    def field(name: str) -> NDArray[np.float64]:
        return fields.setdefault(name, np.repeat(getattr(model, name)[None], worlds, axis=0))

    if options.friction:
        # A contact takes its friction from either geom, from the larger of the two, or from a listed pair.
        drawn = random.uniform(*options.friction, (worlds, 1))
        field("geom_friction")[..., 0] = drawn
        if model.npair:
            field("pair_friction")[..., :2] = drawn[..., None]
    if options.mass or options.center_of_mass:
        low, high = options.mass or (1, 1)
        factor = random.uniform(low, high, (worlds, model.nbody))
        field("body_mass")[:] *= factor
        field("body_inertia")[:] *= factor[..., None]
        shift = random.uniform(-options.center_of_mass, options.center_of_mass, (worlds, 3))
        field("body_ipos")[:, torso] += shift
    if options.gains:
        kp, kv = random.uniform(*options.gains, (2, worlds, model.nu))
        field("actuator_gainprm")[..., 0] *= kp
        field("actuator_biasprm")[..., 1] *= kp
        field("actuator_biasprm")[..., 2] *= kv
    return fields
