"""The API's calls, by their requests."""

import json
from importlib.resources import files
from typing import cast

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

SERVICE_CONFIG = files("ebb").joinpath("service-config.json").read_text()

_REPEATABLE = {
    f"{name['service']}.{name['method']}"
    for config in json.loads(SERVICE_CONFIG)["methodConfig"]
    for name in config["name"]
}


def method_of(request: Message) -> MethodDescriptor:
    for service in request.DESCRIPTOR.file.services_by_name.values():
        name = request.DESCRIPTOR.name.removesuffix("Request")
        if method := service.methods_by_name.get(name):
            return cast(MethodDescriptor, method)
    raise TypeError(f"{request.DESCRIPTOR.full_name} is not the request of a call")


def is_harmless(method: MethodDescriptor) -> bool:
    """Whether any number of tries, however late, do what one does."""
    return method.full_name in _REPEATABLE
