from mpstrain.robots import GO2_WALK, Change, Command, Event, Observed, Reward


def add_payload(models, kg):
    models["body_mass"][:, models.nominal.body("base_link").id] += models.random.uniform(0, kg, models.count)


def gust(world):
    return Change(base_force=world.uniform(3) * world.constant([15, 15, 0]))


def height_error(world):
    return (world.base_height - world.state["height"][:, 0]).abs()


task = GO2_WALK.with_terms(
    Event("payload", add_payload, "start", parameters={"kg": 2}),
    Event("gust", gust, "interval", seconds=3),
    Command("height", lambda world: 0.3 + 0.04 * world.uniform(1), size=1, seconds=(2, 6)),
    Observed("height", lambda world: world.state["height"], scale=10, mirror="same"),
    Reward("height", height_error, weight=-40),
    Reward("torque", lambda world: world.joint_torque.square().sum(dim=1), weight=-0.001),
)
