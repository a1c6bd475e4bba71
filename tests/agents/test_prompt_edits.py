import json
import subprocess

import httpx2

import trinity
from tests.support.plain_agents import CAREFUL

FIND = {"name": "find", "description": "Finds.", "parameters": {"type": "object", "properties": {}}}
OWN = "You sell.\nCustomer: {}\n<notes>\n{}\n</notes>\nBe brief."
TEMPLATE = OWN.format("{{variable 1}}", "{{variable 2}}")
NOTE = {"id": "note", "kind": "planning", "hook": "prompt", "description": "", "prompt": "Sign off."}


def send(llm, system, question="Hi."):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    body = {"model": llm.model, "messages": messages, "tools": [{"type": "function", "function": FIND}]}
    return httpx2.post(
        f"{llm.base_url}/chat/completions", json=body, headers={"authorization": f"Bearer {llm.api_key}"}
    )


def test_merging_an_exports_diff_gives_what_the_proxy_sends(train, shop, tmp_path):
    def agent(case, llm):
        system = OWN.format(case["q"].split()[-1], case["q"].encode().hex())
        return send(llm, system, case["q"]).json()["choices"][0]["message"]["content"]

    def propose(harness, episodes):
        parts = {"tool_descriptions": {"find": "Finds\nan order."}, "modules": [NOTE]}
        return harness.model_copy(update=parts | {"system_prompt": CAREFUL})

    (result := train(agent, propose=propose)).export("export")
    assert result.harness.system_prompt == TEMPLATE.replace("You sell.", CAREFUL).removesuffix("\nBe brief.")
    prompt, tool = tmp_path / "site-1/system_prompt.txt", tmp_path / "site-1/tools/find.txt"
    tool.parent.mkdir(parents=True)
    prompt.write_text(TEMPLATE + "\n")
    tool.write_text("Finds.\n")
    subprocess.run(["git", "apply", "export/changes.diff"], check=True)
    with trinity.load("export", shop.table()) as trained, trained.serve() as llm:
        send(llm, OWN.format("Ann", "Be brief."))

    merged = prompt.read_text().strip().replace("{{variable 1}}", "Ann").replace("{{variable 2}}", "Be brief.")
    assert merged == f"{CAREFUL}\nCustomer: Ann\n<notes>\nBe brief.\n</notes>\n\nSign off."
    assert shop.requests[-1]["messages"][0]["content"] == merged
    assert shop.requests[-1]["tools"][0]["function"]["description"] == tool.read_text().strip() == "Finds\nan order."


def test_the_diff_has_each_sites_texts_and_names_the_code_that_it_lacks(exporting):
    code = NOTE | {"hook": "advise", "prompt": "", "source": "def run(inputs, carry): return None, None"}
    second = {"own_prompt": "Sort it.", "system_prompt": "Sort it well."}
    diff = (exporting(modules=[code], site_texts={2: second}) / "changes.diff").read_text().splitlines()
    assert diff[0].endswith("does not give the tested harness: note.")
    assert diff[2:] == ["+++ b/site-2/system_prompt.txt", "@@ -1 +1 @@", "-Sort it.", "+Sort it well."]


def test_the_whole_request_passes_and_is_marked_and_counted_if_an_edit_no_longer_applies(serve, shop):
    trained = TEMPLATE.replace("Be brief.", CAREFUL)
    llm = serve(own_prompt=TEMPLATE, system_prompt=trained, tool_descriptions={"find": "New."}, modules=[NOTE])
    revised = OWN.format("Ann", "Be brief.").removesuffix("Be brief.") + "Be kind."
    marks = [json.loads(send(llm, revised).headers["x-trinity"]) for _ in range(2)]
    assert [mark["count"] for mark in marks if mark["unchanged"]] == [1, 2]
    assert (shop.requests[-1]["messages"][0]["content"], shop.requests[-1]["tools"][0]["function"]) == (revised, FIND)
