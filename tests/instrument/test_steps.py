"""Work that is written once for sync and async callers changes nothing that the program raises."""

import pytest

import turnspan
from turnspan import Guard


@pytest.mark.parametrize("guard", [Guard(allow=["lookup"]), Guard(tool_timeout=30)])
@pytest.mark.parametrize("error", [StopIteration("empty"), RuntimeError("down"), KeyboardInterrupt()])
def test_a_guarded_tool_raises_its_own_exception(traced, guard, error):
    @turnspan.tool
    def lookup():
        raise error

    with pytest.raises(type(error)) as raised:
        turnspan.agent(guard=guard)(lambda: lookup())()

    assert raised.value is error
