"""What a driver says that it can run. `discover` matches the tasks that it finds against this."""

from pydantic import Field

from trinity.config.section import Count, Name
from trinity.core.data import JsonObject, Record


class CatalogueEntry(Record):
    """One item of a driver's `catalogue()`."""

    name: Name
    options: JsonObject = Field(default_factory=dict)
    description: str = Field(default="", max_length=1000)
    #: Other names that documents use for it.
    aliases: tuple[Name, ...] = ()
    #: Entries of one family share an origin, and are never split.
    family: Name | None = None
    action_budget: Count = 20


class CatalogueTask(CatalogueEntry):
    driver: str

    @property
    def key(self) -> str:
        return f"{self.driver}: {self.name}"

    @property
    def kin(self) -> str:
        return f"{self.driver}: {self.family or self.name}"


class Catalogue(Record):
    entries: tuple[CatalogueEntry, ...] = Field(max_length=20_000)
    #: For a driver in a file: its text and its siblings', by path from its folder.
    sources: dict[str, str]
