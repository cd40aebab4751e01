"""The `AgentExecutor` of langchain-classic."""

import pytest
from langchain_classic.agents import AgentExecutor, create_react_agent, create_tool_calling_agent
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.tools import tool
from test_langchain import ANSWER, ASK, LOOKUP, SHIPPED, WAYS, chat, lookup, one_run

TOOLS = [tool(lookup)]


@pytest.mark.parametrize("way", ["invoke", "ainvoke", "astream"])
def test_an_executor_is_a_named_run_with_measured_tools(traced, way):
    prompt = ChatPromptTemplate([("placeholder", "{messages}"), ("placeholder", "{agent_scratchpad}")])
    agent = create_tool_calling_agent(chat(LOOKUP, ANSWER), TOOLS, prompt)
    WAYS[way](AgentExecutor(agent=agent, tools=TOOLS, name="support"))

    one_run(traced.spans(), "support", [SHIPPED, ANSWER])


def test_an_executor_that_reads_actions_from_text(traced):
    prompt = PromptTemplate.from_template(
        "{tools}\nUse one of [{tool_names}].\n{messages}\nThought:{agent_scratchpad}"
    )
    model = chat("Find it.\nAction: lookup\nAction Input: 7", f"I know.\nFinal Answer: {ANSWER}")
    AgentExecutor(agent=create_react_agent(model, TOOLS, prompt), tools=TOOLS, name="support").invoke(ASK)

    one_run(traced.spans(), "support", [SHIPPED, ANSWER])
