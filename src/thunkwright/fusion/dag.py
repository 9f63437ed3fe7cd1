"""A dependency graph whose nodes can be merged without making a cycle."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from thunkwright.fusion import reasons

T = TypeVar("T")
_SEARCH_LIMIT = 300  # past this many nodes, assume a cycle: it keeps fusion linear


class Node(Generic[T]):
    def __init__(self, content: T, rank: int, inputs: Iterable["Node[T]"]) -> None:
        self.content = content
        self.rank = rank  # above that of every input
        self.inputs = dict.fromkeys(inputs)
        self.users: dict[Node[T], None] = {}
        self._merged_into = self
        for node in self.inputs:
            node.users[self] = None

    @property
    def current(self) -> "Node[T]":
        """The node that this one is now part of."""
        node = self
        while node._merged_into is not node:
            node._merged_into = node._merged_into._merged_into
            node = node._merged_into
        return node

    def obstacle(self, other: "Node[T]") -> str | None:
        """Why they cannot be merged. None if no path from one to the other leads through a third node."""
        first, last = (self, other) if self.rank < other.rank else (other, self)
        pending = [node for node in last.inputs if node.rank > first.rank]
        seen = set(pending)
        while pending:
            inputs = pending.pop().inputs
            if first in inputs or len(seen) > _SEARCH_LIMIT:
                return reasons.PATH_BETWEEN if first in inputs else reasons.SEARCH_GAVE_UP
            for node in inputs:
                if node.rank > first.rank and node not in seen:
                    seen.add(node)
                    pending.append(node)
        return None

    def wait_for(self, other: "Node[T]") -> None:
        """Add an edge from `other`, unless that depends on this node."""
        if other is self or (other.rank > self.rank and (self in other.inputs or self.obstacle(other))):
            return
        self.inputs[other] = other.users[self] = None
        other._raise_users()

    def merge(self, other: "Node[T]") -> None:
        """Take over the edges of `other`."""
        other._merged_into = self
        for node in other.inputs:
            del node.users[other]
            if node is not self:
                node.users[self] = self.inputs[node] = None
        for node in other.users:
            del node.inputs[other]
            if node is not self:
                node.inputs[self] = self.users[node] = None
        first, last = (self, other) if self.rank < other.rank else (other, self)
        self.rank = max([first.rank, *(node.rank + 1 for node in last.inputs if node is not first)])
        self._raise_users()

    def _raise_users(self) -> None:
        pending = [self]
        while pending:
            node = pending.pop()
            for user in node.users:
                if user.rank <= node.rank:
                    user.rank = node.rank + 1
                    pending.append(user)
