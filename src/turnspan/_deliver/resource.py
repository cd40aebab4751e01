"""The resource that describes this process."""

import os
import uuid

from opentelemetry.sdk.resources import Resource


def make_resource(program_name: str) -> Resource:
    """Detect the resource. The service is named after the program, unless a variable names it."""
    found = Resource.create()
    if str(found.attributes.get("service.name")).startswith("unknown_service"):
        found = found.merge(Resource({"service.name": program_name}))
    return for_this_process(found)


def for_this_process(resource: Resource) -> Resource:
    """Give a resource, which may be the parent's, this process's ids and a new instance id."""
    process_ids = {"process.pid": os.getpid(), "process.parent_pid": os.getppid()}
    own: dict[str, int | str] = {key: pid for key, pid in process_ids.items() if key in resource.attributes}
    # Two processes with one id would write into the same metric series.
    if "service.instance.id" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        own["service.instance.id"] = str(uuid.uuid4())
    return resource.merge(Resource(own))
