"""What each member is shown, and what a leader does when one fails."""

import asyncio
import json
from functools import partial

import pytest

from tests.support.harnesses import NUMBER, play, starter, with_sandbox, written
from trinity import Observation
from trinity.config.model import ModelConfig
from trinity.config.task import AgentConfig
from trinity.config.team import Roster, SavedConductor, Seat
from trinity.core.errors import TechnicalFailure
from trinity.core.messages import Message
from trinity.core.model import Reply, Request, Usage
from trinity.harness.agent import ActorTraits, Agent
from trinity.harness.module import Harness
from trinity.harness.runner import Runner
from trinity.harness.teams import crew
from trinity.harness.teams.conductor import conduct
from trinity.harness.teams.coordinator import Move, coordinate
from trinity.harness.teams.crew import majority

USAGE = Usage(input_tokens=10, output_tokens=1)


def workflow(*steps):
    return json.dumps(dict(zip(("workers", "subtasks", "access"), zip(*steps, strict=True), strict=True)))


class Team:
    """Each member says its name and its place. `says` gives other replies, in order, and None is a failure."""

    def __init__(self, self_verify=False, twin="c", **says):
        models = {name: ModelConfig(provider="local", model=name) for name in ("a", "b", "c", "boss")}
        seats = [Seat(name="a", model="a"), Seat(name="b", model="b"), Seat(name="c", model=twin)]
        self.roster = Roster(models=models, seats=seats, self_verify=self_verify, aside_chars=50, max_tokens=50)
        self.says, self.read, self.at_once, self._busy = says, {}, 0, 0

    async def send(self, request):
        scopes, model = dict(scope.split("=") for scope in request.address.split("/")[1:]), request.model
        self.read[scopes["turn"]] = request.messages[-1].text
        self._busy += 1
        await asyncio.sleep(0)
        self.at_once, self._busy = max(self.at_once, self._busy), self._busy - 1
        if (text := self.says[model].pop(0) if self.says.get(model) else f"<{model}{scopes['turn']}>") is None:
            raise TechnicalFailure("it is down")
        return Reply(text=text, usage=USAGE)

    def led_by(self, leader):
        request = Request(system="", messages=(Message(role="user", text="The question."),), max_tokens=9)

        async def keep(done):
            self.crew = done

        return asyncio.run(crew.Team(self.roster, leader, self.send, None, keep).complete(request))

    def conducted(self, recursion=0):
        return self.led_by(partial(conduct, SavedConductor(model="boss", recursion=recursion, max_tokens=99)))

    def coordinated(self, *moves):
        self.offers = []

        async def decide(transcript, options, turn):
            self.offers.append(options)
            return Move(part=moves[turn - 1][0], member=moves[turn - 1][1])

        return self.led_by(partial(coordinate, 5, decide))


def test_a_step_sees_the_request_its_subtask_and_only_its_access_list():
    team = Team(boss=[workflow(("a", "one", []), ("b", "two", []), ("c", "three", [1]), ("a", "four", [2, 3]))])
    reply = team.conducted()
    secrets = ["<a1>", "<b2>", "<c3>", "one", "two", "three", "four"]
    assert {step: [each for each in secrets if each in team.read[step]] for step in "1234"} == {
        "1": ["one"],
        "2": ["two"],
        "3": ["<a1>", "three"],
        "4": ["<b2>", "<c3>", "four"],
    }
    assert all(team.read[step].startswith("The question.") for step in "1234")
    assert (reply.text, reply.usage.input_tokens, team.at_once) == ("<a4>", 50, 2)


def test_a_step_that_nobody_reads_is_not_paid_for():
    team = Team(boss=[workflow(("a", "", []), ("b", "", []))])
    assert (team.conducted().text, sorted(team.read)) == ("<b2>", ["0", "2"])


@pytest.mark.parametrize(
    "written",
    [
        "Let b do it.",
        workflow(("nobody", "", [])),
        workflow(("b", "", [1])),
        workflow(("b", "", [2]), ("c", "", [])),
        workflow(*[("b", "", [])] * 6),
        workflow(("b", "", []), ("b", "check", [1])),
        workflow(("b", "", []), ("conductor", "", [1])),
        json.dumps({"workers": ["b", "c"], "subtasks": [""], "access": [[], []]}),
    ],
)
def test_a_malformed_workflow_is_asked_for_again_and_then_the_strongest_member_answers(written):
    corrected = Team(boss=[written, workflow(("c", "", []))])
    assert corrected.conducted().text == "<c1>" and "was not used" in corrected.read["0"]
    hopeless = Team(boss=[written, written])
    assert hopeless.conducted().text.startswith("<a")
    assert [(each.member, each.problem is None) for each in hopeless.crew.contributions] == [
        ("conductor", False),
        ("a", True),
    ]


def test_a_failed_step_is_shown_as_failed_and_a_failed_last_step_gets_a_stand_in():
    team = Team(boss=[workflow(("a", "", []), ("b", "", [1]))], a=[None], b=[None])
    assert team.conducted().text.startswith("<c") and "(failed)" in team.read["2"]


def test_a_team_in_which_everyone_fails_is_a_technical_failure():
    with pytest.raises(TechnicalFailure, match="no member of the team could answer: it is down"):
        Team(boss=[None], a=[None], b=[None], c=[None]).conducted()


def test_recursion_ends_at_its_bound_and_an_empty_workflow_keeps_the_answer():
    again = workflow(("a", "", []), ("conductor", "", [1]))
    assert Team(boss=[again, workflow(("b", "", []))]).conducted(recursion=1).text == "<b2.1>"
    assert Team(boss=[again, '{"workers":[],"subtasks":[],"access":[]}']).conducted(recursion=1).text == "<a1>"
    endless = Team(boss=[again] * 9)
    assert endless.conducted(recursion=1).text == "<a1>" and sorted(endless.read) == ["0", "1", "2.0"]


def test_a_plan_and_an_objection_reach_the_next_worker_and_acceptance_ends_the_exchange():
    team = Team(b=['{"plan": "Count."}', '{"accept": false, "why": "Too low."}', '{"accept": true, "why": ""}'])
    reply = team.coordinated(("thinker", "b"), ("worker", "a"), ("verifier", "b"), ("worker", "c"), ("worker", None))
    assert reply.text == "<c4>" and "Count." in team.read["2"]
    assert "<a2>" in team.read["4"] and "Too low." in team.read["4"] and "Count." not in team.read["4"]
    team = Team(b=['{"accept": true, "why": ""}'])
    assert team.coordinated(("worker", "a"), ("verifier", "b")).text == "<a1>"


@pytest.mark.parametrize(("own", "verifiers"), [(False, ["b"]), (True, ["a", "b", "c"])])
def test_no_model_verifies_its_own_work_unless_that_is_allowed(own, verifiers):
    team = Team(self_verify=own, twin="a")
    team.coordinated(("worker", "a"), ("worker", None))
    assert team.offers[1]["verifier"] == verifiers


def test_a_coordinator_is_not_offered_a_worker_that_has_failed():
    team = Team(a=[None])
    assert team.coordinated(("worker", "a"), ("worker", "c"), ("worker", None)).text == "<c2>"
    assert team.offers[1]["worker"] == ["b", "c"]


def test_a_vote_goes_to_the_commonest_answer_and_a_tie_to_the_strongest():
    assert Team(a=["1"], b=["2"], c=["2"]).led_by(majority).text == "2"
    assert Team(a=[None], b=["2"], c=["3"]).led_by(majority).text == "2"


def through_a_member(module, texts, replies):
    """Play the steps with a team whose first member has a harness. Returns the decisions and that member's requests."""
    team, requests, replies = Team(), [], iter(replies)
    harnessed = Seat(name="a", model="a", harness=Harness(modules=[module]).as_json())
    roster = team.roster.model_copy(update={"seats": (harnessed, *team.roster.seats[1:])})

    async def models(request):
        requests.append(request)
        return Reply.of(next(replies))

    async def episode(sandbox):
        model = crew.Team(roster, lambda own: own.fall_back(0), models, sandbox).complete
        if isinstance(texts, Request):
            return await model(texts)
        agent = Agent(AgentConfig(system_prompt="Mine."), Runner(Harness(), None), model, ActorTraits(is_team=True))
        return [await agent.act(Observation(text=text), NUMBER) for text in texts]

    return with_sandbox(episode), requests


def test_a_member_with_a_harness_is_sent_what_that_harness_sends_alone():
    counting = written("advise", [], "n = (carry or 0) + 1; return f'Step {n}.', n", "memory")
    texts, replies = ["One.", "Two.", "Three."], ['{"answer": 1}'] * 3
    _, in_team = through_a_member(counting, texts, replies)
    _, alone = play(Harness(modules=[counting]), texts, replies)
    routing = {"address", "model"}
    assert [each.model_dump(exclude=routing) for each in in_team] == [
        each.model_dump(exclude=routing) for each in alone
    ]
    assert in_team[-1].messages[-1].text == "Three.\nNote: Step 3."


def test_after_an_invalid_reply_a_members_note_is_not_shown_with_another_step():
    _, requests = through_a_member(
        starter("calculator"), ["1 + 1?", "2 + 2?"], ["junk", '{"answer": 2}', '{"answer": 4}']
    )
    assert requests[1].messages[-1].text.endswith("Note: 1 + 1 = 2")
    assert [each.text for each in requests[2].messages if "= 4" in each.text] == ["2 + 2?\nNote: 2 + 2 = 4"]


def test_a_members_harness_also_serves_a_request_that_is_not_an_agents():
    schema = {"type": "object", "properties": {"sum": NUMBER}}
    request = Request(system="", messages=[Message.user("Add 1 + 2.")], reply_schema=schema, max_tokens=9)
    reply, [sent] = through_a_member(starter("calculator"), request, ['{"sum": 3}'])
    assert (reply.text, sent.reply_schema, sent.turn) == ('{"sum": 3}', schema, None)
    assert sent.messages[0].text == "Add 1 + 2.\nNote: 1 + 2 = 3"


def test_a_member_whose_module_crashes_gets_a_stand_in():
    [decision], [request] = through_a_member(written("advise", [], "1 / 0"), ["One."], ['{"answer": 1}'])
    assert (decision.action, request.model) == (1, "b")
