"""Seals, verification, exports, erasure and retention."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Self, TypeVar

from typing_extensions import TypedDict

from statelog_schemas.api.request import ApiRequest, Spec
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, VERSION_MAX
from statelog_schemas.proofs import exports
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.proofs.receipts import ERASURE_AGENTS_MAX, Mention

LEAVES_MAX = 100_000
SOUGHT_TEXTS_MAX = 10
POLICIES_BYTES_MAX = 256 * 1024

_ID = Spec(min_length=1, max_length=AGENT_ID_BYTES_MAX)
_TreeSize = Annotated[int, Spec(ge=0, le=2**62)]
_DryRun = Annotated[bool, Spec("Only say what would be removed.", strict=True)]
_T = TypeVar("_T")


def _built(kind: type[_T], found: dict[str, Any]) -> _T:
    """A dataclass from JSON. Members that a later release has added are passed over."""
    return kind(**{each.name: found[each.name] for each in fields(kind) if each.name in found})  # type: ignore[arg-type]


class SealAnswer(TypedDict):
    """`seal` is a C2SP checkpoint: the text of the file to keep."""

    seal: str
    size: int
    public_key: str


@dataclass(kw_only=True)
class GetSeal(ApiRequest[SealAnswer]):
    route = "GET /v1/seal"


@dataclass(kw_only=True)
class PostSeal(ApiRequest[SealAnswer]):
    route = "POST /v1/seal"


@dataclass(kw_only=True)
class GetLeaves(ApiRequest[bytes]):
    route = "GET /v1/seal/leaves"
    media_types = ("application/octet-stream",)
    start: _TreeSize = 0
    count: Annotated[int, Spec(ge=1, le=LEAVES_MAX)] = 1000


class ConsistencyAnswer(TypedDict):
    proof: list[str]


@dataclass(kw_only=True)
class GetConsistency(ApiRequest[ConsistencyAnswer]):
    route = "GET /v1/seal/consistency"
    earlier: _TreeSize
    later: _TreeSize


@dataclass
class VerifyCounts:
    """Release 0.1's client fails on a count that it does not know, so new ones go on the page."""

    agents: int = 0
    records: int = 0
    unsealed_records: int = 0
    erased_agents: int = 0
    cut_agents: int = 0
    resolved_divergences: int = 0


@dataclass
class VerifyPage:
    """Some whole agents, checked against the first `seal_size` leaves."""

    seal_size: int
    counts: VerifyCounts = field(default_factory=VerifyCounts)
    problems: list[Problem] = field(default_factory=list)
    # For each agent: its id, its salt, and the digest of the leaves that it was held against.
    claims: list[tuple[str, str, str]] = field(default_factory=list)
    # What to ask for the next page with, or None after the last.
    next: str | None = None
    # On the first page alone.
    agents_total: int | None = None
    # What was erased, cut or resolved by an admin after the seal that the request named.
    notices: list[Problem] = field(default_factory=list)
    # Those that retention has removed whole.
    expired_agents: int = 0

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> Self:
        lists = {
            name: [_built(Problem, each) for each in found.get(name, ())] for name in ("problems", "notices")
        }
        return _built(cls, found | lists | {"counts": _built(VerifyCounts, found["counts"])})


@dataclass(kw_only=True)
class GetVerify(ApiRequest[VerifyPage]):
    route = "GET /v1/verify"
    agent: Annotated[str | None, _ID] = None
    after: Annotated[str | None, Spec(pattern="^([0-9A-Fa-f]{2})*$", max_length=8192)] = None
    earlier: Annotated[_TreeSize, Spec("The size of a seal that you kept, to hold the agents against.")] = 0


@dataclass
class DerivedAnswer:
    problems: list[Problem]
    # What differs from the seals for a reason that is allowed, such as damage that an admin wrote off.
    notices: list[Problem] = field(default_factory=list)

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> Self:
        return cls(*([_built(Problem, it) for it in found.get(name, ())] for name in ("problems", "notices")))


@dataclass(kw_only=True)
class GetVerifyDerived(ApiRequest[DerivedAnswer]):
    route = "GET /v1/verify/derived"
    annex: Annotated[
        str, Spec("The line that begins with `annex` in a seal that you kept.", max_length=100)
    ] = ""
    agent: Annotated[str | None, _ID] = None


@dataclass(kw_only=True)
class GetExport(ApiRequest[bytes]):
    route = "GET /v1/export"
    media_types = (exports.MEDIA_TYPE,)
    agent: Annotated[str, _ID]
    earlier: Annotated[_TreeSize, Spec("The size of a seal to prove consistency with.")] = 0
    first: Annotated[int | None, Spec("Export only the versions from this one on.", ge=0, le=VERSION_MAX)] = (
        None
    )
    last: Annotated[int | None, Spec("Export only the versions up to this one.", ge=0, le=VERSION_MAX)] = None


@dataclass(frozen=True)
class Erasure:
    """What an erasure removed, or after a dry run what it would remove."""

    agents: list[str]
    records: int
    alerts: int
    # Other agents that began as copies of these. They are not erased, and the receipt only counts them.
    forks: list[str]
    remains: list[str]
    # The signed receipt, which is the text of a file to keep. None after a dry run.
    receipt: str | None = None
    # Where other agents hold the texts that were looked for.
    mentions: list[Mention] = field(default_factory=list)

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> Self:
        return _built(
            cls, found | {"mentions": [_built(Mention, each) for each in found.get("mentions", ())]}
        )


@dataclass(kw_only=True)
class PostErase(ApiRequest[Erasure]):
    route = "POST /v1/erase"
    sent_as = "json"
    # A misspelled dry_run must not erase.
    refuses_unknown_fields = True
    agents: Annotated[list[Annotated[str, _ID]], Spec(max_length=ERASURE_AGENTS_MAX)] = field(
        default_factory=list
    )
    tags: Annotated[dict[str, str], Spec("Also erase the agents that have all of these.", max_length=100)] = (
        field(default_factory=dict)
    )
    look_for: Annotated[
        list[str] | None,
        Spec("Texts to look for in other agents. They are stored nowhere.", max_length=SOUGHT_TEXTS_MAX),
    ] = None
    dry_run: _DryRun = False


@dataclass(frozen=True)
class PolicyOutcome:
    """What one retention policy did, or would do."""

    name: str
    # How many agents came under it, how many of those went whole, and how many lost old versions.
    agents: int
    removed: int
    cut: int
    records: int
    # Agents that are old enough to go whole, but are not finished, are held, or are named by an open alert.
    unfinished: int


@dataclass(frozen=True)
class Expiry:
    """What retention removed, or after a dry run what it would remove."""

    # The agents that were cut or removed whole.
    agents: int
    records: int
    # Agents that were left whole because they do not verify.
    skipped: list[str]
    # The agents that were removed whole.
    removed: list[str] = field(default_factory=list)
    # In order of precedence, so the default is last.
    policies: list[PolicyOutcome] = field(default_factory=list)

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> Self:
        policies = [_built(PolicyOutcome, each) for each in found.get("policies", ())]
        return _built(cls, found | {"policies": policies})


@dataclass(kw_only=True)
class PostExpire(ApiRequest[Expiry]):
    route = "POST /v1/expire"
    sent_as = "json"
    refuses_unknown_fields = True
    before: Annotated[
        str | None,
        Spec("Cut the agents that no policy names at this time.", max_length=100, examples=["90d ago"]),
    ] = None
    policies: Annotated[
        str | dict[str, Any] | None, Spec("The text of a file of policies, or the same as an object.")
    ] = None
    dry_run: _DryRun = False
