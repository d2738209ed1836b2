from mpstrain.robots import G1_WALK, Reward


def knee_speed(world):
    return world.joint_velocity[:, world.joints("knee")].square().sum(dim=1)


task = G1_WALK.with_terms(Reward("knee_speed", knee_speed, weight=-0.005))
