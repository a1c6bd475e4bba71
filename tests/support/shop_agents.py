"""The same agent in five libraries, each with its own loop. None knows of Trinity."""

import json
import ssl

import httpx2

from tests.support.shop_model import RULE
from tests.support.shop_model import price as price_of

PROMPT = "You sell things.\nUse the tool."
ARGUMENTS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
# A client that loads the system's certificates takes longer to make than an episode takes to play.
_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def price(item: str) -> str:
    """Look up a price."""
    return f"costs {price_of(item)}"


def openai_client(llm, **options):
    from openai import OpenAI

    return OpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=httpx2.Client(verify=_TRUST), **options)


def anthropic_client(llm, **options):
    from anthropic import Anthropic

    return Anthropic(base_url=llm.base_url, api_key=llm.api_key, http_client=httpx2.Client(verify=_TRUST), **options)


def with_openai(case, llm):
    tools = [{"type": "function", "function": {"name": "price", "description": "A price.", "parameters": ARGUMENTS}}]
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": case["question"]}]
    with openai_client(llm) as client:
        while True:
            reply = client.chat.completions.create(model=llm.model, messages=messages, tools=tools).choices[0].message
            if not reply.tool_calls:
                return reply.content
            messages.append(reply)
            for call in reply.tool_calls:
                result = price(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def with_anthropic(case, llm):
    tools = [{"name": "price", "description": "A price.", "input_schema": ARGUMENTS}]
    messages = [{"role": "user", "content": case["question"]}]
    with anthropic_client(llm) as client:
        while True:
            with client.messages.stream(
                model=llm.model, max_tokens=99, system=PROMPT, messages=messages, tools=tools
            ) as own:
                reply = own.get_final_message()
            if not (calls := [block for block in reply.content if block.type == "tool_use"]):
                return reply.content[-1].text
            results = [{"type": "tool_result", "tool_use_id": x.id, "content": price(**x.input)} for x in calls]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


def with_langgraph(case, llm):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    model = ChatOpenAI(model=llm.model, base_url=llm.base_url, api_key=llm.api_key, streaming=True).bind_tools([price])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([price]))
    graph.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return (
        graph.compile().invoke({"messages": [("system", PROMPT), ("user", case["question"])]})["messages"][-1].content
    )


async def with_agents_sdk(case, llm):
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
    from openai import AsyncOpenAI

    http = httpx2.AsyncClient(verify=_TRUST)
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key, http_client=http) as client:
        agent = Agent(
            "shop", instructions=PROMPT, tools=[function_tool(price)], model=OpenAIResponsesModel(llm.model, client)
        )
        result = Runner.run_streamed(agent, case["question"], run_config=RunConfig(tracing_disabled=True))
        async for _ in result.stream_events():
            pass
    return result.final_output


NODE = """
const { question } = JSON.parse(require("fs").readFileSync(0, "utf8"));
const parameters = { type: "object", properties: { item: { type: "string" } } };
const tools = [{ type: "function", function: { name: "price", parameters } }];
const messages = [{ role: "system", content: "You sell things." }, { role: "user", content: question }];
(async () => {
  for (;;) {
    const response = await fetch(`${process.env.OPENAI_BASE_URL}/chat/completions`, {
      method: "POST",
      headers: { authorization: `Bearer ${process.env.OPENAI_API_KEY}`, "content-type": "application/json" },
      body: JSON.stringify({ model: "any", messages, tools }),
    });
    const { message } = (await response.json()).choices[0];
    if (!message.tool_calls) return console.log(message.content);
    messages.push(message);
    for (const call of message.tool_calls) {
      const cost = 3 * JSON.parse(call.function.arguments).item.slice(4);
      messages.push({ role: "tool", tool_call_id: call.id, content: `costs ${cost}` });
    }
  }
})();
"""


def add_the_rule(harness, episodes):
    return harness.model_copy(update={"system_prompt": f"{PROMPT}\n{RULE}"})
