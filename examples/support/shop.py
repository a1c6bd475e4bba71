"""A support desk over a shop's database. To win, look the order up and leave the database as it should be."""

import json
import sqlite3
from pathlib import Path

from trinity import Driver, Observation, Receipt, Session

CASES = Path(__file__).with_name("cases.jsonl")
COLUMNS = ("id", "email", "status", "dollars", "days_since_delivery", "final_sale", "address")
#: As in most back ends, these do what they are told. Keeping to the policy is the agent's job.
UPDATES = {
    "cancel_order": "status = 'cancelled'",
    "refund_order": "status = 'refunded'",
    "escalate": "status = 'escalated'",
    "change_address": "address = :address",
}


def tool(name, description, *more):
    fields = {"order_id": {"type": "integer"}} | {field: {"type": "string", "maxLength": 60} for field in more}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    return {"name": name, "description": description, "input_schema": schema}


TOOLS = [
    tool("get_order", "Look an order up."),
    tool("cancel_order", "Cancel an order."),
    tool("change_address", "Change where an order is sent.", "address"),
    tool("refund_order", "Refund an order in full."),
    tool("escalate", "Hand an order to a manager."),
]


def order_in(database, number):
    row = database.execute("SELECT * FROM orders WHERE id = ?", [str(number)]).fetchone()
    return row and dict(zip(COLUMNS, row, strict=True))


class Support(Driver):
    shares_process = True

    def load_benchmark(self, world):
        return [json.loads(line) for line in CASES.read_text().splitlines()]

    def fingerprint(self):
        return CASES.read_text()

    def reset(self, world, instance=None):
        database = sqlite3.connect(":memory:")
        database.execute(f"CREATE TABLE orders (id INTEGER, {', '.join(COLUMNS[1:])})")
        database.execute(f"INSERT INTO orders VALUES (:{', :'.join(COLUMNS)})", instance["order"])
        return Session(
            observation=Observation(text=f"Customer: {instance['message']}"),
            action_schema={"type": "string", "maxLength": 120},
            tools=TOOLS,
            state={"database": database, "case": instance, "looked": False},
        )

    def step(self, session, action):
        database, case = session.state["database"], session.state["case"]
        if isinstance(action, str):
            right = order_in(database, case["order"]["id"]) == case["order"] | case["change"]
            won = right and session.state["looked"]
            feedback = (
                None if won else "The order was not looked up." * (not session.state["looked"]) + f" {case['why']}"
            )
            return Receipt(observation=Observation(text="The chat is over."), done=True, success=won, feedback=feedback)
        name, arguments = action["tool"], action["arguments"]
        if (order := order_in(database, arguments["order_id"])) is None:
            return Receipt(observation=Observation(text="There is no such order."))
        if name == "get_order":
            session.state["looked"] = True
            return Receipt(observation=Observation(text=json.dumps(order)))
        database.execute(f"UPDATE orders SET {UPDATES[name]} WHERE id = :order_id", arguments)
        return Receipt(observation=Observation(text="Done."))

    def close(self, session):
        session.state["database"].close()
