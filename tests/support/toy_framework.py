"""A small agent framework. It knows nothing of turnspan."""

import json
from dataclasses import dataclass, field
from typing import Any

from support.loops import offer, opening

listeners = []  # each is called with an event's name and its details


def _emit(event, *details):
    for listener in listeners:
        listener(event, *details)


@dataclass
class Result:
    output: Any


@dataclass
class ToolMessage:
    content: str
    error: Exception | None = None


@dataclass
class Tool:
    name: str
    function: Any

    def run(self, call_id, arguments):
        try:
            return ToolMessage(self.function(**arguments))
        except LookupError as error:
            return ToolMessage(f"It went wrong: {error}", error)


@dataclass
class Agent:
    """It stops at prose or at `final_result`, and hands over at `transfer`. Its `skills` are no `Tool`s."""

    name: str | None
    client: Any
    tools: list = field(default_factory=list)
    skills: dict = field(default_factory=dict)
    peers: list = field(default_factory=list)
    screen: Any = None  # is given the task before the first model call

    def run(self, task, user=None):
        if self.screen is not None:
            self.check(task)
        speaker, messages = self, opening(task)
        while True:
            tools = {tool.name: tool for tool in speaker.tools}
            offered = offer(*tools, *speaker.skills, "transfer", "final_result")
            reply = speaker.client.chat.completions.create(model="gpt-4o", messages=messages, tools=offered)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return Result(message.content)
            for call in message.tool_calls:
                name, arguments = call.function.name, json.loads(call.function.arguments)
                if name == "final_result":
                    return Result(arguments)
                if name == "transfer":
                    speaker = next(agent for agent in [self, *self.peers] if agent.name == arguments["to"])
                    _emit("handoff", speaker)
                    content = "Transferred."
                elif name in speaker.skills:
                    _emit("skill_start", call.id, name, arguments)
                    _emit("skill_end", call.id, content := speaker.skills[name](**arguments))
                else:
                    content = _carry_out(tools[name], call.id, arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": content or "Done."})

    async def run_async(self, task, user=None):
        return self.run(task, user=user)

    def check(self, task):
        return self.screen(task)


def _carry_out(tool, call_id, arguments):
    try:
        return tool.run(call_id, arguments).content
    except OSError:
        raise
    except Exception as error:  # as many frameworks do
        return f"Error: {error}"


@dataclass
class Team:
    name: str
    members: list

    def run(self, task):
        for member in self.members:
            task = member.run(task).output
        return task
