"""The corridor as a Trinity driver."""

from corridor import SCHEMA, STEPS, sight

from trinity import Driver, Observation, Receipt, Session


class Corridor(Driver):
    shares_process = True

    def reset(self, world, instance=None):
        seed = instance["seed"]
        return Session(observation=Observation(text=sight(seed, 0)), action_schema=SCHEMA, state=[seed, 0])

    def step(self, session, action):
        session.state[1] += 1
        done = session.state[1] == STEPS
        return Receipt(
            observation=Observation(text=sight(*session.state)), done=done, success=done and action == "walk"
        )


def create_driver(options):
    return Corridor(options)
