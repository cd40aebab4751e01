"""The queries that we ship, read from the dashboards and the cookbook."""

import json
import re
from urllib.parse import quote

from services.servers import ROOT


def panels(kind):
    """The panels of one data source, by "dashboard: title"."""
    found = {}
    for path in sorted((ROOT / "grafana/dashboards").glob("*.json")):
        for panel in json.loads(path.read_text())["panels"]:
            if panel["datasource"]["type"] == kind:
                found[f"{path.stem}: {panel['title']}"] = panel
    return found


def filled(query, **chosen):
    """The query as Grafana sends it: each variable has the chosen value, or the dashboards' default."""
    pages = [json.loads(path.read_text()) for path in (ROOT / "grafana/dashboards").glob("*.json")]
    variables = [variable for page in pages for variable in page["templating"]["list"]]
    defaults = {
        variable["name"]: variable.get("allValue") or variable.get("current", {}).get("value", "")
        for variable in variables
    }

    def value(match):
        name = match["bare"] or match["name"]
        if name not in chosen:
            return defaults[name]
        if match["format"] == "percentencode":
            return quote(chosen[name], safe="")
        return re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", chosen[name]) if match["name"] else chosen[name]

    return re.sub(r"\$(?P<bare>\w+)|\$\{(?P<name>\w+):(?P<format>regex|percentencode)\}", value, query)


def recipes(language):
    """The cookbook's code blocks in one language, by "heading" and then "heading 2"."""
    found = {}
    for section in (ROOT / "docs/search-traces.md").read_text().split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)\n```", section, re.DOTALL), 1):
            found[heading if number == 1 else f"{heading} {number}"] = block
    return found
