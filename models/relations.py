"""Which checks watch the same thing, or depend on each other."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Self

LOCAL_HOST = "localhost"


class Resource(NamedTuple):
    """Something that a check watches. Checks that share one are related."""

    kind: Literal["port", "unit", "container", "service"]
    name: str
    host: str = LOCAL_HOST

    @classmethod
    def from_address(cls, host: str, port: int) -> Self:
        host = host.lower().strip("[]").removesuffix(".")
        return cls("port", str(port), LOCAL_HOST if host in ("127.0.0.1", "::1", "0.0.0.0") else host)

    @classmethod
    def from_unit(cls, unit: str) -> Self:
        return cls("unit", unit.removesuffix(".service"))


class CheckRelations:
    """No result contains the check that was asked about, and an unknown check has no relations."""

    def __init__(
        self,
        dependencies: Mapping[str, Sequence[str]],
        resources: Mapping[str, Iterable[Resource]] | None = None,
    ) -> None:
        """Both arguments are keyed by check name. A check without a port is on `LOCAL_HOST`."""
        self._dependencies = dependencies
        self._hosts: dict[str, str] = {}
        self._checks_by_host: dict[str, set[str]] = defaultdict(set)
        self._components = {name: [name] for name in dependencies}
        first_users: dict[Resource, str] = {}
        for name, parents in dependencies.items():
            watched = list((resources or {}).get(name, ()))
            self._hosts[name] = next((item.host for item in watched if item.kind == "port"), LOCAL_HOST)
            self._checks_by_host[self._hosts[name]].add(name)
            for other in (*parents, *(first_users.setdefault(item, name) for item in watched)):
                self._merge_components(name, other)
        self._service_components = {
            self.get_component_id(name) for item, name in first_users.items() if item.kind == "service"
        }

    def __contains__(self, name: str) -> bool:
        return name in self._dependencies

    def get_related(self, name: str) -> frozenset[str]:
        """Return the checks that a chain of `depends_on`, `service` or shared resources links to `name`."""
        return frozenset(self._components.get(name, ())) - {name}

    def get_component_id(self, name: str) -> str:
        """Return a key that is equal for two checks exactly if they are related or identical."""
        return self._components.get(name, [name])[0]

    def has_service(self, name: str) -> bool:
        """Return whether `name` or a related check has a `service`."""
        return self.get_component_id(name) in self._service_components

    def get_host(self, name: str) -> str:
        return self._hosts.get(name, "")

    def get_same_host(self, name: str) -> frozenset[str]:
        """Return the checks whose target is on the host of `name`. They are evidence, and join nothing."""
        return frozenset(self._checks_by_host.get(self.get_host(name), ())) - {name}

    def get_dependencies(self, name: str) -> list[str]:
        """Return the transitive `depends_on` of `name`, nearest first."""
        ancestors = list(self._dependencies.get(name, ()))
        for ancestor in ancestors:
            ancestors += [other for other in self._dependencies.get(ancestor, ()) if other not in ancestors]
        return ancestors

    def _merge_components(self, first: str, second: str) -> None:
        pair = self._components[first], self._components.setdefault(second, [second])
        smaller, larger = sorted(pair, key=len)
        if smaller is not larger:
            larger += smaller
            self._components.update(dict.fromkeys(smaller, larger))
