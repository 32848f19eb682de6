"""What each kind of database provides, and the state that is kept for each connection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, ClassVar

from sqlalchemy import Connection

from celery_wheel.store.transactions import ANSWER_TIMEOUT_S

CONNECT_TIMEOUT_S = 5
# Ends a write whose count of rows nobody reads, and whose failure nobody handles before rolling back.
RESULT_UNUSED = "/* result unused */"
_MOST_HELD_CHARACTERS = 20_000

# Called after each tick in which the server did nothing, with the count of them. It may raise `TimeoutError`.
OnSilence = Callable[[int], None]


@dataclass
class Session:
    """Our state for one connection.

    To save round trips, a transaction's BEGIN and its small writes with no result are held back, and sent in one
    message with the next statement. The server sees the same statements in the same order.
    """

    # The server ends a transaction whose client is silent for this long, which frees a frozen process's locks.
    patience_s: int = ANSWER_TIMEOUT_S
    # Stands in a comment in each statement, by which a second connection finds it among those that are running.
    tag: str = field(default_factory=lambda: f"celery_wheel {token_hex(6)}")
    in_transaction: bool = False
    owes_begin: bool = False
    # MySQL's SET TRANSACTION applies to the next one, which must then begin even if it is empty.
    has_set_next: bool = False
    held: list[str] = field(default_factory=list)
    # The error of a message that had held writes. A caller may take it for that of its own statement and go on,
    # so it is raised again until the transaction is rolled back.
    failure: BaseException | None = None

    def statements_for(self, statement: str) -> list[str]:
        """Take a statement with its values filled in, and return those to send now, apart from a BEGIN."""
        if statement == "BEGIN":
            self.in_transaction = self.owes_begin = True
            return []
        if statement == "ROLLBACK":
            self.held, self.failure = [], None
        elif self.failure:
            raise self.failure
        if statement in ("COMMIT", "ROLLBACK"):
            self.in_transaction = False
            if self.owes_begin and not self.held and not self.has_set_next:
                self.owes_begin = False
                return []
        self.has_set_next = statement.startswith("SET TRANSACTION")
        self.held.append(f"/* {self.tag} */ {statement}")
        may_wait = self.in_transaction and statement.endswith(RESULT_UNUSED)
        if may_wait and sum(map(len, self.held)) < _MOST_HELD_CHARACTERS:
            return []
        statements, self.held = self.held, []
        return statements


class Driver(ABC):
    """One kind of database. A `raw` argument is a connection of its library, and not SQLAlchemy's."""

    # Defaults for `connect_args`, and for `create_engine`.
    connect_arguments: ClassVar[Mapping[str, Any]]
    engine_options: ClassVar[Mapping[str, Any]] = {}

    @abstractmethod
    def connect(self, arguments: Sequence[Any], keywords: Mapping[str, Any], on_silence: OnSilence) -> Any:
        """Open a connection that reports its server's silences."""

    @abstractmethod
    def set_up(self, raw: Any, session: Session) -> None:
        """Prepare a new connection. It may come from the user's own `creator`, and not from `connect`."""

    def set_patience(self, raw: Any, session: Session, patience_s: int) -> None:
        """Change how long the server lets this connection be silent in a transaction."""
        session.patience_s = patience_s

    def fileno(self, raw: Any) -> int:
        """Return the file descriptor of the connection's socket."""
        return int(raw.fileno())

    def is_running(self, raw: Any, tag: str) -> bool:
        """Whether the server is running a statement of another connection that has this tag."""
        return False

    def refuse_if_unfit(self, connection: Connection, label: str) -> None:  # noqa: B027
        """Raise `ConfigError` if the server's version or settings cannot work."""
