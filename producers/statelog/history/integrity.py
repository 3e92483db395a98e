"""Verification, seals, exports and erasure, as a client sees them.

The server checks the rows that it stores. The signature, the Merkle tree, and whether every agent
in the tree is accounted for are checked here, without taking its word.
"""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from statelog.http import Http
from statelog_schemas.api import integrity as api
from statelog_schemas.api.integrity import Erasure as Erasure
from statelog_schemas.api.integrity import Expiry as Expiry
from statelog_schemas.errors import InvalidInput, LimitExceeded, NotAllowed, SetupError
from statelog_schemas.proofs import exports, merkle
from statelog_schemas.proofs.audit import Problem, Verification, not_in_seal
from statelog_schemas.proofs.exports import ExportVerification
from statelog_schemas.proofs.notes import BadProof, PublicKey, from_base64
from statelog_schemas.proofs.receipts import RECEIPT_BYTES_MAX, Receipt
from statelog_schemas.proofs.seals import (
    SEAL_BYTES_MAX,
    Leaf,
    LeafKind,
    LeafRole,
    Seal,
    fold_leaf,
    split_leaves,
    subject_of,
)

SLOW_CALL_SECONDS = 3600.0
LEAVES_PAGE = 50_000

File = str | os.PathLike[str]
# Called with the name of a step, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], object]


def load_key(key: PublicKey | File) -> PublicKey:
    """A public key, from its text or from a file that holds it."""
    if isinstance(key, PublicKey):
        return key
    if isinstance(key, str) and key.count("+") >= 2 and not os.path.exists(key):
        return PublicKey.parse(key)
    return PublicKey.parse(read_text(key, SEAL_BYTES_MAX, "public key"))


def verify_export(
    path: File, key: PublicKey | File, *, seal: Seal | File | None = None
) -> ExportVerification:
    """Check an export with no server. `seal` is one that you kept, which the export's must extend."""
    key = load_key(key)
    earlier = None if seal is None else Seal.open(_seal_text(seal), key)
    with open(path, "rb") as file:
        return exports.check_export(file.read, key, earlier)


def verify_receipt(receipt: File, key: PublicKey | File) -> Receipt:
    """Check an erasure receipt, given as text or as a file, with no server. Raises BadProof."""
    return Receipt.open(_note_text(receipt, RECEIPT_BYTES_MAX, "receipt"), load_key(key))


class IntegrityMethods:
    _http: Http

    def verify(
        self,
        agent_id: str | None = None,
        *,
        seal: Seal | File | None = None,
        key: PublicKey | File | None = None,
        progress: Progress | None = None,
    ) -> Verification:
        """Check one agent, or the whole log, and return what was found.

        The log is always held against the server's latest seal. Give a `seal` that you kept, and
        the `key`, to also catch someone who controls the server. Raises BadProof if that key did
        not sign that seal.
        """
        return _Verifier(self._http, agent_id, seal, key, progress or (lambda *_: None)).run()

    def seal(self) -> Seal:
        """Seal all that has been delivered. Keep the result's `text` where the server cannot reach it."""
        return Seal.parse(self._http.ask(api.PostSeal(), timeout=SLOW_CALL_SECONDS)["seal"])

    def latest_seal(self) -> Seal:
        return Seal.parse(self._http.ask(api.GetSeal())["seal"])

    def public_key(self) -> PublicKey:
        return PublicKey.parse(self._http.ask(api.GetSeal())["public_key"])

    def seal_extends(self, earlier: Seal | File, later: Seal | File, *, key: PublicKey | File) -> bool:
        """Whether the server can prove that the later seal holds all that the earlier one did."""
        key = load_key(key)
        first, second = (Seal.open(_seal_text(seal), key) for seal in (earlier, later))
        proof = []
        if 0 < first.size < second.size:
            proof = self._http.ask(api.GetConsistency(earlier=first.size, later=second.size))["proof"]
        return second.extends(first, [from_base64(node) for node in proof])

    def export(
        self,
        agent_id: str,
        path: File,
        *,
        seal: Seal | File | None = None,
        first: int | None = None,
        last: int | None = None,
    ) -> ExportVerification:
        """Write an agent's records and proofs to a file, and return what checking that file gives.

        With the `seal` that an auditor holds, the file also proves that its own seal extends that one.
        `first` and `last` limit it to those versions and the ones between. Read the result's `disclosure`
        before you hand such a file over: the proof needs the state before the range, and may need records.
        """
        earlier = None if seal is None else Seal.parse(_seal_text(seal))
        request = api.GetExport(
            agent=agent_id, earlier=earlier.size if earlier else 0, first=first, last=last
        )
        data = self._http.ask(request, timeout=SLOW_CALL_SECONDS)
        if (first, last) != (None, None) and not data.startswith(exports.RANGE_MAGIC):
            raise SetupError("This server can only export whole agents. Upgrade it, or ask for no range.")
        result = exports.check_export(io.BytesIO(data).read, self.public_key(), earlier)
        result.key_given = False
        Path(path).write_bytes(data)
        return result

    def erase(
        self,
        agents: str | Iterable[str] = (),
        *,
        tags: Mapping[str, str] | None = None,
        look_for: str | Iterable[str] = (),
        dry_run: bool = False,
    ) -> Erasure:
        """Remove for good the agents named, and those that have all of the tags.

        It returns once their bytes are off the store's disk. Their ids can never be used again.
        The result's `mentions` say where other agents hold the texts in `look_for`. Those are not erased.
        """
        texts = [look_for] if isinstance(look_for, str) else list(look_for)
        named = [agents] if isinstance(agents, str) else list(agents)
        request = api.PostErase(agents=named, tags=dict(tags or {}), look_for=texts or None, dry_run=dry_run)
        return self._http.ask(request, timeout=SLOW_CALL_SECONDS)

    def expire(
        self,
        before: str | datetime | None = None,
        *,
        policies: Mapping[str, Any] | File | None = None,
        dry_run: bool = False,
    ) -> Expiry:
        """Run retention once. With neither `before` nor `policies`, the server's own apply.

        `before` is a time such as "90d ago", and removes the records that no state from then on needs.
        `policies` is a file of them, or its content as a dict. They can remove finished agents whole, whose
        ids can then never be used again. Agents that the server's own policies keep for ever always stay.
        """
        moment = before.isoformat() if isinstance(before, datetime) else before
        given: str | dict[str, Any] | None = None
        if isinstance(policies, Mapping):
            given = dict(policies)
        elif policies is not None:
            given = read_text(policies, api.POLICIES_BYTES_MAX, "file of policies")
        request = api.PostExpire(before=moment, policies=given, dry_run=dry_run)
        try:
            return self._http.ask(request, timeout=SLOW_CALL_SECONDS)
        except InvalidInput as mistake:
            # The server does not know the file's name.
            if isinstance(given, str) and str(mistake).startswith("policies:"):
                mistake.args = (f"{policies}{str(mistake).removeprefix('policies')}",)
            raise


@dataclass(slots=True)
class _Claim:
    """The server's word that it held an agent against these leaves, of the first `size` in the tree."""

    agent_id: str
    size: int
    digest: bytes
    found: bytes = b""
    in_kept_seal: bool = False


@dataclass
class _Tally:
    """What the leaves say, once they are known to be those of the seal."""

    tree: merkle.Frontier = field(default_factory=merkle.Frontier)
    unaccounted: dict[bytes, int] = field(default_factory=dict)
    erased: set[bytes] = field(default_factory=set)
    erased_since_kept: int = 0
    expired: set[bytes] = field(default_factory=set)
    expired_since_kept: set[bytes] = field(default_factory=set)
    # The agents whose main line an admin chose after the kept seal.
    ordered_since_kept: set[bytes] = field(default_factory=set)

    def is_removed(self, subject: bytes) -> bool:
        return subject in self.erased or subject in self.expired


class _Verifier:
    """Rows come first and leaves last, so whatever is sealed, cut or erased meanwhile is accounted for."""

    def __init__(
        self,
        http: Http,
        agent_id: str | None,
        seal: Seal | File | None,
        key: PublicKey | File | None,
        progress: Progress,
    ) -> None:
        self._http, self._agent_id, self._progress = http, agent_id, progress
        self._key = PublicKey.parse(http.ask(api.GetSeal())["public_key"]) if key is None else load_key(key)
        self._kept = None if seal is None else Seal.open(_seal_text(seal), self._key)
        self._claims: dict[bytes, _Claim] = {}
        self._result = Verification(key_given=key is not None)

    def run(self) -> Verification:
        result = self._result
        try:
            result.seal_size = self._latest().size
            self._check_rows()
            # With nothing of the caller's own to check them against, one agent's leaves would prove no more.
            if self._agent_id is None or self._kept or result.key_given:
                try:
                    self._check_tree(result.seal_size, self._latest())
                except NotAllowed:
                    if self._agent_id is None:
                        raise
                    self._check_export(self._agent_id)
        except BadProof as error:
            result.problems.append(Problem("seal", str(error)))
        return result

    def _latest(self) -> Seal:
        try:
            return Seal.open(self._http.ask(api.GetSeal())["seal"], self._key)
        except BadProof as error:
            raise BadProof(f"The server's seal is not valid. {error}") from None

    def _check_rows(self) -> None:
        result = self._result
        for page in self._pages():
            if page.seal_size < result.seal_size:
                raise BadProof("The server checked its rows against less than its whole tree.")
            for agent_id, salt, digest in page.claims:
                claim = _Claim(agent_id, page.seal_size, from_base64(digest))
                self._claims[subject_of(agent_id, from_base64(salt))] = claim
            for name, count in asdict(page.counts).items():
                setattr(result, name, getattr(result, name) + count)
            result.expired_agents += page.expired_agents
            result.problems += page.problems
            result.notices += page.notices
        self._progress("Derived tables", 0, 1)
        broken = {problem.agent_id for problem in result.problems} - {""}
        annex = self._kept.annex.line().strip() if self._kept else ""
        request = api.GetVerifyDerived(agent=self._agent_id, annex=annex)
        derived = self._http.ask(request, timeout=SLOW_CALL_SECONDS)
        result.notices += derived.notices
        # A changed record also differs from the rows that were derived from it. That is no second problem.
        result.problems += (problem for problem in derived.problems if problem.agent_id not in broken)
        self._progress("Derived tables", 1, 1)

    def _pages(self) -> Iterator[api.VerifyPage]:
        after, total, earlier = None, 0, self._kept.size if self._kept else 0
        while True:
            page = self._http.ask(
                api.GetVerify(agent=self._agent_id, after=after, earlier=earlier), timeout=SLOW_CALL_SECONDS
            )
            yield page
            total = max(total, page.agents_total or 0, self._result.agents)
            self._progress("Agents", self._result.agents, total)
            if (after := page.next) is None:
                return

    def _check_tree(self, size_at_start: int, latest: Seal) -> None:
        kept, result = self._kept, self._result
        if kept and kept.size > size_at_start:
            raise BadProof(
                f"Your seal has {kept.size:,} leaves and the server's tree only {size_at_start:,}: "
                "the log was cut back or replaced."
            )
        tally = _Tally()
        if kept:
            self._read_leaves(tally, kept.size, size_at_start, latest.size)
            if tally.tree.root() != kept.root:
                raise BadProof("The server's tree does not extend your seal: it was rewritten.")
        self._read_leaves(tally, latest.size, size_at_start, latest.size)
        if tally.tree.root() != latest.root:
            raise BadProof("The server's leaves do not add up to its own seal.")

        for claim in self._claims.values():
            if claim.found != claim.digest:
                message = f"The server did not hold agent {claim.agent_id!r} against its sealed leaves."
                result.problems.append(Problem("seal", message, claim.agent_id))
        if kept:
            self._account_for_kept_seal(tally)
        if self._agent_id is None:
            result.erased_agents = len(tally.erased)
            result.expired_agents = len(tally.expired - tally.erased)
            for subject, version in tally.unaccounted.items():
                message = f"A sealed agent (subject {subject.hex()[:16]}, up to version {version}) is gone."
                result.problems.append(Problem("removed", f"{message} No erasure accounts for it."))

    def _check_export(self, agent_id: str) -> None:
        """A team may not read the tree's leaves. Its agent's export has those that matter, with proofs."""
        request = api.GetExport(agent=agent_id, earlier=self._kept.size if self._kept else 0)
        data = self._http.ask(request, timeout=SLOW_CALL_SECONDS)
        checked = exports.check_export(io.BytesIO(data).read, self._key, self._kept)
        if checked.agent_id != agent_id:
            raise BadProof(f"The server gave the proofs of another agent than {agent_id!r}.")
        self._result.problems += [each for each in checked.problems if each not in self._result.problems]

    def _account_for_kept_seal(self, tally: _Tally) -> None:
        """Say which agents the kept seal vouches for no longer, or never did."""
        result = self._result
        outside = [claim.agent_id for claim in self._claims.values() if not claim.in_kept_seal]
        if self._agent_id is not None:
            result.problems += map(not_in_seal, outside)
            return
        if tally.erased_since_kept:
            message = f"Agents that were erased since your seal: {tally.erased_since_kept:,}."
            result.notices.append(Problem("erasure", message))
        if expired := tally.expired_since_kept:
            message = f"Agents that retention removed whole since your seal: {len(expired):,}."
            if ordered := expired & tally.ordered_since_kept:
                message += f" Those of them whose main line an admin had chosen meanwhile: {len(ordered):,}."
            result.notices.append(Problem("expiry", message))
        if outside:
            result.notices.append(
                Problem("unsealed", f"Agents that your seal does not hold: {len(outside):,}.")
            )

    def _read_leaves(self, tally: _Tally, end: int, size_at_start: int, total: int) -> None:
        tree, kept_size = tally.tree, self._kept.size if self._kept else 0
        while tree.size < end:
            count = min(LEAVES_PAGE, end - tree.size)
            page = self._http.ask(api.GetLeaves(start=tree.size, count=count))
            if not (leaves := list(split_leaves(page))) or len(leaves) > count:
                raise BadProof(f"The server cannot show leaf {tree.size:,} of its tree.")
            for data in leaves:
                leaf = Leaf.decode(data)
                claim = self._claims.get(leaf.subject)
                if claim and tree.size < claim.size:
                    claim.found = fold_leaf(claim.found, data)
                if claim and tree.size < kept_size:
                    claim.in_kept_seal = True
                if leaf.role is LeafRole.ORDERED and tree.size >= kept_size:
                    tally.ordered_since_kept.add(leaf.subject)
                if leaf.kind is LeafKind.ERASURE and leaf.role is LeafRole.EXPIRED:
                    tally.expired.add(leaf.subject)
                    tally.unaccounted.pop(leaf.subject, None)
                    if tree.size >= kept_size:
                        tally.expired_since_kept.add(leaf.subject)
                elif leaf.kind is LeafKind.ERASURE:
                    tally.erased_since_kept += tree.size >= kept_size and leaf.subject not in tally.erased
                    tally.erased.add(leaf.subject)
                    tally.unaccounted.pop(leaf.subject, None)
                elif not claim and tree.size < size_at_start and not tally.is_removed(leaf.subject):
                    tally.unaccounted[leaf.subject] = max(
                        leaf.version, tally.unaccounted.get(leaf.subject, 0)
                    )
                tree.append(merkle.leaf_hash(data))
            self._progress("Leaves", tree.size, total)


def _seal_text(seal: Seal | File) -> str:
    return seal.text if isinstance(seal, Seal) else _note_text(seal, SEAL_BYTES_MAX, "seal")


def _note_text(note: File, bytes_max: int, what: str) -> str:
    return note if isinstance(note, str) and "\n" in note else read_text(note, bytes_max, what)


def read_text(path: File, bytes_max: int, what: str) -> str:
    with open(path, "rb") as file:
        data = file.read(bytes_max + 1)
    if len(data) > bytes_max:
        raise LimitExceeded(f"{os.fspath(path)} is no {what}: one has at most {bytes_max:,} bytes.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadProof(f"{os.fspath(path)} is no {what}: it is not UTF-8 text.") from None
