"""The figures of a report. In JSON their keys are in camel case."""

from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from trinity.core.data import Record


class Figures(Record):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)
