"""Reading a policy file, as people really write one."""

from pathlib import Path

import pytest
from support import programs

from turnspan._checks.policy_file import read_policy

POLICY = """# Who may do what
[tools.refund]
requires = ["orders:write"]
writes = true

[tools."*"]
requires = ["shop"]

[agents."*"]
permissions = ["shop", "orders:read"]

[agents."night_*"]
permissions = ["shop"]

[agents.admin]
permissions = ["orders:write"]
"""


def written(text):
    Path("policy.toml").write_bytes(text if type(text) is bytes else text.encode())
    return "policy.toml"


@pytest.mark.parametrize("saved", [POLICY, "\ufeff" + POLICY.replace("\n", "\r\n"), POLICY.rstrip()])
def test_patterns_add_to_a_tool_and_narrow_an_agent(saved):
    policy = read_policy(written(saved))
    assert policy.of_tool("Refund") == ({"orders:write", "shop"}, True)
    assert policy.of_tool("re-fund") == policy.of_tool("refund")
    assert policy.of_tool("lookup") == ({"shop"}, False)
    assert [policy.grant(name) for name in ("day", "night_shift", "admin")] == [
        {"shop", "orders:read"},
        {"shop"},
        {"orders:write"},
    ]
    assert policy.guard is None


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            POLICY.replace("writes =", "write ="),
            "line 4: tools.refund.write is no key .* Did you mean writes",
        ),
        (POLICY.replace("[agents.admin", "[agent.admin"), "line 15: agent is no key .* Did you mean agents"),
        (POLICY.replace("true", '"true"'), "line 4: tools.refund.writes must be true or false"),
        (POLICY.replace('["shop"]', '"shop"', 1), r'line 7: tools."\*".requires must be a list of strings'),
        ("[tools.shop.refund]\nwrites = true", r'needs quotes: \[tools."shop.refund"\]'),
        ("[agents.a]", "agents.a needs permissions"),
        ("tools = 3", "tools must be a table"),
        ("[guard]\nmax_turn = 3", "line 2: guard.max_turn is no key .* Did you mean max_turns"),
        ('[guard]\nmax_turns = "3"', "line 2: guard.max_turns must be a whole number above 0"),
        ('[guard]\nrisky = ["refund"]', "guard needs both risky"),
        ('rules = ["json:load_s"]', "line 1: rules names 'json:load_s', .* Did you mean loads"),
        ('rules = ["no_such_module:rule"]', "No module named 'no_such_module'"),
        ('rules = ["json:__name__"]', "which is no function"),
        ('rules = ["json:loads", "pickle:loads"]', "needs a name of its own"),
        ("[tools.refund]\nwrites = True", r"not valid TOML: .*line 2"),
        (POLICY.encode("utf-16"), "not in UTF-8"),
        ("", "policy.toml is empty"),
        ("# [guard]\n# max_turns = 3\n", "policy.toml is empty"),
        ("rules = []\n[tools]\n[guard]\n# max_turns = 3\n", "policy.toml is empty"),
        ('[guard]\napprove = "json:load_s"', "line 2: guard.approve names 'json:load_s'"),
        ("[guard]\nallow = [1]", "line 2: guard.allow"),
        ("#" * 2**21, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:30] if type(value) is str else "bytes",
)
def test_a_mistake_is_named_with_its_place(text, said):
    with pytest.raises(ValueError, match=said):
        read_policy(written(text))


@pytest.mark.parametrize(("guard", "count"), [("", 1), ("rules = true", 1), ("max_turns = 5", 0)])
def test_a_guard_enforces_the_policys_rules_only_if_it_is_meant_to(guard, count):
    assert len(read_policy(written(f'rules = ["json:loads"]\n[guard]\n{guard}')).guard.rules) == count


@pytest.mark.parametrize("path", ["policy.toml", "missing.toml"])
def test_the_program_does_not_start(path):
    written("[guard]\nmax_turn = 3")
    done = programs.turnspan("run", "--policy", path, programs.write("app.py", "print('started')"))
    assert (done.returncode, done.stdout) == (2, "")
    assert path in done.stderr and "Traceback" not in done.stderr
