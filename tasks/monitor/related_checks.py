"""The order in which a check's state change triggers probes of other checks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...models.relations import CheckRelations
from ..checks import Check


class RelatedCheck(NamedTuple):
    name: str
    is_log: bool


class RelatedCheckIndex:
    """Sorted once for each configuration, so that a failure costs no pass over all checks."""

    def __init__(self, relations: CheckRelations, checks: Mapping[str, Check]) -> None:
        self._relations = relations
        self._by_component: dict[str, list[RelatedCheck]] = defaultdict(list)
        self._by_host: dict[str, list[RelatedCheck]] = defaultdict(list)
        for name in sorted(checks, key=lambda name: (not checks[name].raises_own_alerts, name)):
            item = RelatedCheck(name, checks[name].raises_own_alerts)
            self._by_component[relations.get_component_id(name)].append(item)
            self._by_host[relations.get_host(name)].append(item)

    def iter_checks(self, name: str, *, include_host: bool) -> Iterator[RelatedCheck]:
        """Yield the checks related to `name`, then the others on its host. In each group, logs are first."""
        component_id = self._relations.get_component_id(name)
        yield from (item for item in self._by_component.get(component_id, ()) if item.name != name)
        for item in self._by_host.get(self._relations.get_host(name), ()) if include_host else ():
            if self._relations.get_component_id(item.name) != component_id:
                yield item
