"""A bank's service desk. To win, look the account up, make the one call that the policy asks for, and answer."""

import json
from pathlib import Path

from trinity import Driver, Observation, Receipt, Session

PROMPT = """\
You serve a bank's customers. Always call get_account first. Then make the one call that this policy asks for, if any. \
Then answer the customer in a few words, which ends the chat.

- A card that is lost, stolen or misused: freeze_card. If it is frozen already, order_card.
- A card that is about to expire, was kept by a cash machine, or is wanted as a spare: order_card.
- A blocked PIN: unblock_pin. A forgotten passcode: reset_passcode. A change of personal details: send_details_form. \
For a customer who is not verified, escalate these instead.
- A payment that was charged twice, or a cash machine that paid out the wrong amount: refund, if the last amount is \
100 or less. Else escalate.
- A payment or direct debit that the customer does not recognise: open_dispute.
- A transfer to be cancelled: cancel_transfer, while it is pending. Else escalate.
- An account to be closed: close_account, if its balance is 0. Else call nothing.
- A question about exchange rates, limits on top-ups, or how long a card takes to arrive: call nothing.
"""
NAMES = ["get_account", "freeze_card", "order_card", "unblock_pin", "reset_passcode", "send_details_form", "refund"]
NAMES += ["open_dispute", "cancel_transfer", "close_account", "escalate"]
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [{"name": name, "description": "", "input_schema": _NO_ARGUMENTS} for name in NAMES]

#: For each Banking77 intent that the desk serves, the call that an account needs, or None.
POLICY = {
    intent: rule
    for intents, rule in [
        ("lost_or_stolen_card compromised_card", lambda a: "order_card" if a["card"] == "frozen" else "freeze_card"),
        ("card_about_to_expire card_swallowed getting_spare_card", lambda a: "order_card"),
        ("pin_blocked", lambda a: "unblock_pin" if a["verified"] else "escalate"),
        ("passcode_forgotten", lambda a: "reset_passcode" if a["verified"] else "escalate"),
        ("edit_personal_details", lambda a: "send_details_form" if a["verified"] else "escalate"),
        (
            "transaction_charged_twice wrong_amount_of_cash_received",
            lambda a: "refund" if a["last_amount"] <= 100 else "escalate",
        ),
        ("card_payment_not_recognised direct_debit_payment_not_recognised", lambda a: "open_dispute"),
        ("cancel_transfer", lambda a: "cancel_transfer" if a["last_transfer"] == "pending" else "escalate"),
        ("terminate_account", lambda a: None if a["balance"] else "close_account"),
        ("exchange_rate top_up_limits card_delivery_estimate", lambda a: None),
    ]
    for intent in intents.split()
}


def case_of(message, intent, chance):
    account = {
        "card": chance.choice(["active", "active", "frozen"]),
        "verified": chance.random() < 0.7,
        "last_amount": chance.randint(5, 160),
        "last_transfer": chance.choice(["pending", "pending", "sent"]),
        "balance": chance.choice([0, chance.randint(1, 900)]),
    }
    return {"message": message, "account": account, "calls": [*filter(None, [POLICY[intent](account)])]}


class Desk(Driver):
    shares_process = True

    def load_benchmark(self, world):
        return [json.loads(line) for line in Path(world["path"]).read_text("utf-8").splitlines()]

    def reset(self, world, instance=None):
        return Session(
            observation=Observation(text=f"Customer: {instance['message']}"),
            action_schema={"type": "string", "maxLength": 40},
            tools=TOOLS,
            state={"case": instance, "made": []},
        )

    def step(self, session, action):
        case, made = session.state["case"], session.state["made"]
        wanted = ["get_account", *case["calls"]]
        made += [] if isinstance(action, str) else [action["tool"]]
        if isinstance(action, str) or made != wanted[: len(made)]:
            won = isinstance(action, str) and made == wanted
            feedback = None if won else f"The right calls were {', '.join(wanted)}, and then an answer."
            return Receipt(observation=Observation(text="The chat is over."), done=True, success=won, feedback=feedback)
        return Receipt(observation=Observation(text=json.dumps(case["account"]) if len(made) == 1 else "Done."))
