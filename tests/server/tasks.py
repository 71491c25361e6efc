"""Twenty small tasks with tools, for a real model: `python -m tests.server.tasks --help`. CI does not run them."""

import json
import re
from collections import Counter

import click

from tests.server.process import NAME, official_client, serving

MAX_TURNS, MAX_TOKENS = 5, 120  # a task that needs more of either has looped
MARKUP = re.compile(r'</?tool|"arguments"|<\|')


def looked_up(table):
    return lambda *keys: table.get(" ".join(map(str, keys)).lower(), "Not found.")


# By name: the description, the types of the arguments, and the function.
TOOLS = {
    "get_time": ("Get the local time in a city.", {"city": "string"}, looked_up({"lima": "06:45", "cairo": "13:45"})),
    "get_stock": (
        "Get how many units of an item are in the warehouse.",
        {"item": "string"},
        lambda item: 412 if "bolt" in item else 57,
    ),
    "multiply": ("Multiply two numbers.", {"a": "number", "b": "number"}, lambda a, b: a * b),
    "add": ("Add two numbers.", {"a": "number", "b": "number"}, lambda a, b: a + b),
    "convert_currency": (
        "Convert an amount of money.",
        {"amount": "number", "from_currency": "string", "to_currency": "string"},
        lambda amount, *_: amount * 11,
    ),
    "get_order_status": (
        "Get the status of an order.",
        {"order_id": "string"},
        looked_up({"a-1093": '{"status": "shipped"}', "b-2210": '{"status": "cancelled"}'}),
    ),
    "get_phone_number": (
        "Get the phone number of a department.",
        {"department": "string"},
        looked_up({"sales": "555-0142", "support": "555-0177"}),
    ),
    "get_opening_hours": (
        "Get the opening hours of a place, by its name.",
        {"place": "string"},
        lambda place: "7 am to 4 pm" if "café" in place.lower() else "Not found.",
    ),
    "get_gate": ("Get the gate of a flight.", {"flight": "string"}, looked_up({"qx204": "Gate C19"})),
    "get_tide": ("Get the time of the next high tide at a port.", {"port": "string"}, looked_up({"brest": "17:20"})),
    "get_port": ("Get the port where a ship lies.", {"ship": "string"}, looked_up({"heron": "Brest"})),
    "set_alarm": ("Set an alarm.", {"hour": "integer", "minute": "integer"}, lambda h, m: f"Alarm set for {h}:{m:02}."),
    "count_words": ("Count the words of a text.", {"text": "string"}, lambda text: len(text.split())),
}
# The question, its tools, and what a right answer holds.
TASKS = [
    ("What time is it in Lima?", "get_time", ["6:45"]),
    ("What time is it in Cairo?", "get_time get_stock multiply", ["13:45|1:45"]),
    ("How many bolts do we have in the warehouse?", "get_stock get_time", ["412"]),
    ("What is 317 times 28?", "multiply add", ["8,?876"]),
    ("Add 1289 and 4455.", "multiply add", ["5,?744"]),
    ("Convert 40 euros to Swedish kronor.", "convert_currency", ["440"]),
    ("What is the status of my order A-1093?", "get_order_status get_phone_number", ["shipped"]),
    ("What is the phone number of sales?", "get_order_status get_phone_number", ["555-0142"]),
    ("When is Café Müller open?", "get_opening_hours", ["7", "4"]),
    ("Which gate does flight QX204 leave from?", "get_gate get_time", ["C19"]),
    ("When is the next high tide in Brest?", "get_tide get_port", ["17:20|5:20"]),
    ("Set an alarm for 7:15, and confirm it.", "set_alarm", ["7:15"]),
    ('Count the words in "the tide waits for no one at all".', "count_words", ["8|eight"]),
    ("What time is it in Lima and in Cairo?", "get_time", ["6:45", "13:45|1:45"]),
    ("How many bolts and how many hinges are in stock?", "get_stock", ["412", "57"]),
    ("Check the orders A-1093 and B-2210.", "get_order_status", ["shipped", "cancell?ed"]),
    ("Give me the gate of flight QX204 and the time in Lima.", "get_gate get_time", ["C19", "6:45"]),
    ("Find the port of the ship Heron, and then the next high tide there.", "get_port get_tide", ["17:20|5:20"]),
    ("What is the status of order Z-1?", "get_order_status", ["not (be )?found|not available|n't (be )?f"]),
    ("Say hello.", "get_time", ["hello|hi"]),
]


def described(name):
    description, types, _ = TOOLS[name]
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def result_of(name, arguments):
    try:
        _, types, function = TOOLS[name]
        return str(function(*(arguments[key] for key in types)))
    except (KeyError, TypeError, AttributeError, ValueError):
        return "Invalid call."


def through_the_server(client, question, tools):
    """Return the final answer, or None if the task loops."""
    messages = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        (choice,) = client.chat.completions.create(
            model=NAME, messages=messages, tools=tools, temperature=0, max_tokens=MAX_TOKENS
        ).choices
        if not choice.message.tool_calls:
            return None if choice.finish_reason == "length" else choice.message.content or ""
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = result_of(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


class Reference:
    """transformers, with the prompt that it reads from SmolLM2's model card. The card shows no way to give results."""

    def __init__(self, name, wording):
        import huggingface_hub
        import transformers

        card = huggingface_hub.ModelCard.load(huggingface_hub.hf_hub_download(name, "README.md")).text
        self.prompt, self.wording = re.search(r'Template\("""(.*?)"""\)', card, re.DOTALL)[1], wording
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="auto")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def __call__(self, question, tools):
        system = self.prompt.replace("{{ tools }}", json.dumps(tools))
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        for _ in range(MAX_TURNS):
            given = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            ids = self.model.generate(**given, max_new_tokens=MAX_TOKENS, do_sample=False)[
                0, given.input_ids.shape[1] :
            ]
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            try:
                calls = json.loads(re.search(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)[1])
                results = [(call["name"], result_of(call["name"], call["arguments"])) for call in calls]
            except (TypeError, ValueError, KeyError):
                return None if len(ids) == MAX_TOKENS else text
            messages += [{"role": "assistant", "content": text}, {"role": "user", "content": self.wording(results)}]
        return None


def as_qsample_words_them(results):
    from qsample.store.recipe import built_in

    (form,) = built_in()["smollm2"].tool_formats
    lines = [form.result.replace("$name", name).replace("$result", result) for name, result in results]
    return "\n".join(lines) + form.after_results


def report(solve):
    outcomes = Counter()
    for question, names, expected in TASKS:
        answer = solve(question, [described(name) for name in names.split()])
        if answer is None or MARKUP.search(answer):
            outcome = "loops" if answer is None else "shows markup"
        else:
            outcome = "right" if all(re.search(rf"(?i)\b0?({each})", answer) for each in expected) else "wrong"
        outcomes[outcome] += 1
        click.echo(f"{outcome:13}{question} {answer!r}")
    click.echo(dict(outcomes))
    return outcomes


def check_the_weather(client):
    """SmolLM2-1.7B makes as many calls as a question needs, in one turn, and then answers."""
    tool = described("get_time")
    tool["function"] |= {"name": "get_weather", "description": "Get the current weather in a city."}
    asked = {"What's the weather in Oslo right now?": ["Oslo"], "Weather in Paris and in Rome?": ["Paris", "Rome"]}
    for question, cities in (asked | {"Say hello.": []}).items():
        messages, common = [{"role": "user", "content": question}], {"model": NAME, "tools": [tool], "temperature": 0}
        reply = client.chat.completions.create(messages=messages, **common).choices[0].message
        calls = reply.tool_calls or []
        assert [json.loads(call.function.arguments)["city"] for call in calls] == cities, reply
        if calls:
            messages += [reply, *({"role": "tool", "tool_call_id": call.id, "content": "Rain, 8 C"} for call in calls)]
            reply = client.chat.completions.create(messages=messages, **common).choices[0].message
            assert not reply.tool_calls and "8" in reply.content, reply
        assert not MARKUP.search(reply.content), reply


@click.command()
@click.argument("model")
@click.option("--reference", type=click.Choice(["bare", "worded"]), help="Run transformers, with results like this.")
def main(model, reference):
    """MODEL is a bundle to serve, or with --reference the hub id of SmolLM2."""
    if reference:
        wordings = {"bare": lambda results: "\n".join(each for _, each in results), "worded": as_qsample_words_them}
        report(Reference(model, wordings[reference]))
    else:
        with serving(model) as server:
            client = official_client(server)
            check_the_weather(client)
            outcomes = report(lambda question, tools: through_the_server(client, question, tools))
            assert not outcomes["loops"] and not outcomes["shows markup"]


if __name__ == "__main__":
    main()
