"""Requests that once crashed or stalled a service, each with what its refusal must say."""


def chain(links, link=lambda reference: reference):
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{links}": {"enum": [1, 2]}}}


def with_schema(schema):
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    return "/v1/completions", {"prompt": "Hi", "max_tokens": 4, "response_format": wanted}


def with_chat(**fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, **fields}


def with_prompt(prompt, **fields):
    return "/v1/completions", {"prompt": prompt, "max_tokens": 4, **fields}


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def tools(count):
    return [{"type": "function", "function": {"name": f"f{index}"}} for index in range(count)]


# Each gives a route, a body and the cause.
PAST_A_LIMIT = {
    "a chain of 2,500 references": lambda: (*with_schema(chain(2500)), "more than 512 references"),
    "128 prompts and 300,000 biases": lambda: (
        *with_prompt(["Hi"] * 128, logit_bias=dict.fromkeys(map(str, range(300_000)), 1)),
        "logit_bias has 300000 entries; the limit is 4096",
    ),
    "a schema of 3.7 MB": lambda: (
        *with_schema({"enum": [f"{index:034}" for index in range(100_000)]}),
        "is over 262144",
    ),
    "900,000 stop strings": lambda: (*with_prompt("Hi", stop=["a"] * 900_000), "the limit is 64"),
    "70,000 tools": lambda: (*with_chat(tools=tools(70_000)), "the limit is 1024"),
    "100,000 messages": lambda: (*with_chat(messages=[{"role": "user", "content": ""}] * 100_000), "limit is 16384"),
    "a million empty lists": lambda: (*with_prompt([[]] * 1_300_000), "the limit is 500000"),
    "400,000 empty lists": lambda: (*with_chat(chat_template_kwargs={"a": [[]] * 400_000}), "than 200000 values"),
    "a million prompts": lambda: (*with_prompt([""] * 1_300_000), "at most 128"),
    "500 levels of nesting": lambda: (*with_chat(chat_template_kwargs=nested(500)), "more than 128 levels"),
    "a prompt of 4 MB": lambda: (*with_prompt("a " * 2_000_000), "far more than fit"),
    "a prompt of 2 million ids": lambda: (*with_prompt([1] * 2_000_000), "leaves no room"),
}

# These are within every limit that can be checked beforehand.
TOO_COMPLEX = {
    "a pattern that expands a million times": lambda: (
        *with_schema({"type": "string", "pattern": "^((a{100}){100}){100}$"}),
        "the JSON schema",
    ),
    "30,000 required keys": lambda: (
        *with_schema({"type": "object", "required": list(map(str, range(30_000)))}),
        "too complex",
    ),
    "3,000 pattern properties": lambda: (
        *with_schema({"type": "object", "patternProperties": {f"^{index}x.*": {} for index in range(3000)}}),
        "too complex",
    ),
}
